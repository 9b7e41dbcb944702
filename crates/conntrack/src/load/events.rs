//! The connections in the output of `conntrack -E -o timestamp`.

use dropsleuth_core::census::{TCP, TcpState};
use dropsleuth_core::parse::conntrack;
use dropsleuth_core::text::count;
use foldhash::HashMap;

use super::flows::decimal_seconds;
use super::recorder::Recorder;
use super::{LoadError, Recorded};
use crate::Nanos;
use crate::table::{State, Timeouts};

#[derive(Clone, Copy, PartialEq)]
enum Event {
    New,
    Update,
    Destroy,
}

const EVENTS: [(&str, Event); 3] =
    [("[NEW]", Event::New), ("[UPDATE]", Event::Update), ("[DESTROY]", Event::Destroy)];

pub fn is_event_log(text: &str) -> bool {
    text.lines().take(100).any(|line| split(line).is_some())
}

/// Takes every line, so that an error can give its number.
pub fn from_events(lines: impl Iterator<Item = String>) -> Result<Recorded, LoadError> {
    let (mut recorder, mut open) = (Recorder::default(), HashMap::default());
    let (usual, mut begun_earlier) = (Timeouts::default(), 0);
    for (line, number) in lines.zip(1..) {
        let bad = |problem: String| LoadError::Line(number, problem);
        let Some((stamp, event, rest)) = split(&line) else {
            if conntrack::looks_like_entry(&line) {
                return Err(bad("it has no [NEW], [UPDATE] or [DESTROY]".into()));
            }
            continue;
        };
        let now = time(stamp)
            .ok_or_else(|| bad("it has no time; record with `conntrack -E -o timestamp`".into()))?;
        let entry = conntrack::entry(rest).map_err(bad)?;
        let key = (entry.protocol, entry.zone, entry.original);
        if event == Event::New {
            let index = recorder.begin(now, entry.protocol, entry.original);
            if entry.protocol != TCP {
                recorder.end(index, now, State::Idle);
            }
            open.insert(key, index);
            continue;
        }
        let Some(&index) = open.get(&key) else {
            begun_earlier += u64::from(event == Event::Destroy);
            continue;
        };
        let is_running = recorder.connections[index].lifetime == Nanos::MAX;
        // Without an update, an entry's last packet came one timeout before its end.
        let ending = match (event, entry.state) {
            (Event::Update, Some(TcpState::CLOSE)) => Some((State::Reset, 0)),
            (Event::Update, Some(state)) if state.is_closed() => Some((State::Closed, 0)),
            (Event::Destroy, _) if entry.protocol != TCP => Some((State::Idle, usual.idle)),
            (Event::Destroy, _) if !is_running => None,
            (Event::Destroy, _) if !entry.replied => Some((State::Unanswered, usual.unanswered)),
            (Event::Destroy, Some(TcpState::CLOSE)) => Some((State::Reset, usual.reset)),
            (Event::Destroy, _) => Some((State::Closed, usual.closed)),
            _ => None,
        };
        if let Some((state, ago)) = ending {
            recorder.end(index, now.saturating_sub(ago), state);
        }
        if event == Event::Destroy {
            open.remove(&key);
        }
    }
    if begun_earlier > 0 {
        let connections = count(begun_earlier, "connection");
        recorder.notes.push(format!("Left out: {connections} that began before the log did."));
    }
    recorder.finish()
}

/// What comes before the event's name, the event, and the entry after it.
fn split(line: &str) -> Option<(&str, Event, &str)> {
    line.match_indices('[').take(2).find_map(|(at, _)| {
        EVENTS.iter().find_map(|&(name, event)| {
            let is_it = line.get(at..at + name.len())?.eq_ignore_ascii_case(name);
            is_it.then(|| (&line[..at], event, &line[at + name.len()..]))
        })
    })
}

fn time(stamp: &str) -> Option<Nanos> {
    let stamp = stamp.trim().strip_prefix('[')?.strip_suffix(']')?;
    match stamp.split_once('.') {
        // Old versions pad the microseconds on the wrong side, with spaces.
        Some((whole, micros)) if micros.ends_with(' ') => {
            decimal_seconds(&format!("{}.{:0>6}", whole.trim(), micros.trim()))
        }
        _ => decimal_seconds(stamp),
    }
}
