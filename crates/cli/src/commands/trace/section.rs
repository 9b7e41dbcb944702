//! The closing tables of a trace: totals, ends of paths, queues and branches.

use std::path::PathBuf;

use dropsleuth_core::text::{count, list, number};
use dropsleuth_linux::branch::{Branches, Jump, Side};
use dropsleuth_linux::stream::{Crowded, Paths, Summary, Total};
use maud::{Markup, html};
use serde_json::{Value, json};

use super::lines;
use crate::output::Section;
use crate::render::terminal::Align::{self, Left, Right};
use crate::render::terminal::{BOLD, DIM, PLAIN, Terminal};

const ROWS_IN_TERMINAL: usize = 40;
const JUMPS_IN_DETAIL: usize = 3;

pub struct Streamed {
    pub summary: Summary,
    /// For the JSON report: the first events, and how many more there were.
    pub events: Option<(Vec<String>, u64)>,
    pub written: Option<(PathBuf, u64)>,
}

pub struct TraceSection {
    pub streamed: Option<Streamed>,
    pub branches: Option<Branches>,
}

/// One table, which the terminal and the page both show.
#[derive(Default)]
struct Block {
    headline: String,
    columns: Vec<(&'static str, Align)>,
    rows: Vec<Vec<String>>,
    /// Each is a heading with lines that must not be wrapped.
    details: Vec<(String, Vec<String>)>,
    notes: Vec<String>,
}

impl Streamed {
    fn sum(&self, field: fn(&Total) -> u64) -> u64 {
        self.summary.totals.iter().map(field).sum()
    }

    fn drops(&self) -> Block {
        let (drops, left_out) = (self.sum(|total| total.drops), self.sum(|total| total.left_out));
        let (packets, healthy) = (self.sum(|total| total.packets), self.summary.healthy_hidden);
        let merged = if packets == drops {
            String::new()
        } else {
            format!(" ({})", count(packets, "packet"))
        };
        let headline = match left_out {
            0 => format!("Traced {}{merged}; none left out.", count(drops, "drop")),
            _ => format!(
                "Traced {}{merged}. The stream left out {} (--rate); the totals are exact.",
                count(drops, "drop"),
                number(left_out)
            ),
        };
        let row = |total: &Total| {
            let (why, location) = (lines::why(&total.why), lines::location(&total.location));
            vec![number(total.packets), number(total.left_out), why, location]
        };
        let hidden = format!("{} of healthy traffic hidden (--all).", count(healthy, "drop"));
        let written = self.written.iter().map(|(path, packets)| {
            format!("Wrote {} to {}.", count(*packets, "packet"), path.display())
        });
        Block {
            headline,
            columns: vec![("Packets", Right), ("Left out", Right), ("Why", Left), ("Where", Left)],
            rows: self.summary.totals.iter().map(row).collect(),
            notes: (healthy > 0).then_some(hidden).into_iter().chain(written).collect(),
            ..Block::default()
        }
    }
}

fn paths(paths: &Paths) -> Block {
    let rows = paths.ends.iter().map(|end| {
        let [mean, max] = [end.mean_ns, end.max_ns].map(lines::span);
        let location = lines::location(&end.ending.location);
        vec![number(end.packets), mean, max, lines::fate(&end.ending), location]
    });
    let left_out = format!("{} more matched and were left out (--rate).", number(paths.left_out));
    let lost =
        format!("{} found no room, so some paths have gaps.", count(paths.lost_steps, "step"));
    let notes = [(paths.left_out, left_out), (paths.lost_steps, lost)];
    Block {
        headline: format!("Followed {}.", count(paths.followed, "packet")),
        columns: vec![
            ("Packets", Right),
            ("Mean", Right),
            ("Longest", Right),
            ("End", Left),
            ("Where", Left),
        ],
        rows: rows.collect(),
        notes: notes.into_iter().filter(|(amount, _)| *amount > 0).map(|(_, note)| note).collect(),
        ..Block::default()
    }
}

fn queues(queues: &[Crowded]) -> Block {
    let row = |Crowded { queue, owner, netns, times, .. }: &Crowded| {
        let sizes = [queue.queued, queue.true_size, queue.limit].map(|bytes| number(bytes.into()));
        let whose = [owner.socket.clone(), Some(lines::process(owner)), netns.clone()];
        let whose: Vec<_> = whose.into_iter().flatten().filter(|part| !part.is_empty()).collect();
        [&[lines::fullness(*queue)][..], &sizes, &[number(*times), whose.join(", ")]].concat()
    };
    let numbers = ["Peak", "Queued", "True size", "Limit", "Times"].map(|title| (title, Right));
    Block {
        headline: match queues.len() {
            0 => "No receive queue was almost full.".to_owned(),
            some => format!("Almost full: {}.", count(some as u64, "receive queue")),
        },
        columns: [&numbers[..], &[("Socket", Left)]].concat(),
        rows: queues.iter().map(row).collect(),
        ..Block::default()
    }
}

fn branches(Branches { function, jumps, .. }: &Branches) -> Block {
    let dropping: Vec<_> = jumps.iter().filter(|jump| jump.drops > Some(0)).collect();
    let drops = count(dropping.iter().filter_map(|jump| jump.drops).sum(), "drop");
    let deciding = jumps.iter().filter(|jump| jump.drops_when.is_some()).count() as u64;
    let headline = match dropping[..] {
        [] if deciding == 0 => {
            format!("No jump of {function} decides a drop, so all were counted.")
        }
        [] => format!("None of the {} to a drop in {function} was taken.", count(deciding, "way")),
        [only] => format!("{drops} in {function}, all decided at {}.", only.at),
        _ => format!("{drops} in {function}, decided at {} jumps.", dropping.len()),
    };
    let row = |jump: &Jump| {
        let after = jump.calls_before.last().map(|call| format!("after {call}"));
        let landmark = jump.source.last().cloned().or(after);
        let drops = jump.drops.map(number).unwrap_or_default();
        let landmark = landmark.unwrap_or_default();
        vec![drops, number(jump.taken), number(jump.not_taken), jump.at.clone(), landmark]
    };
    Block {
        headline,
        columns: vec![
            ("Drops", Right),
            ("Taken", Right),
            ("Not taken", Right),
            ("Jump", Left),
            ("Place", Left),
        ],
        rows: jumps.iter().map(row).collect(),
        details: dropping.into_iter().take(JUMPS_IN_DETAIL).map(jump_in_detail).collect(),
        notes: vec!["Jumps are counted on the whole host, whatever the filters.".to_owned()],
    }
}

fn jump_in_detail(jump: &Jump) -> (String, Vec<String>) {
    let side = if jump.drops_when == Some(Side::Taken) { "taken" } else { "not taken" };
    let calls = match jump.calls_before.as_slice() {
        [] => "No call lies on every way to it.".to_owned(),
        calls => format!("It comes after {}.", list(calls, usize::MAX)),
    };
    let source = jump.source.iter().enumerate();
    let source = source
        .map(|(level, line)| format!("{} {line}", if level == 0 { "at" } else { "inlined at" }));
    let heading = format!("{} drops when {side}. {calls}", jump.at);
    (heading, jump.code.iter().cloned().chain(source).collect())
}

impl TraceSection {
    /// A warning if the function dropped more than its jumps account for.
    pub fn drops_past_the_probes(&self) -> Option<String> {
        let Branches { function, jumps, .. } = self.branches.as_ref()?;
        let decided =
            jumps.iter().filter_map(|jump| jump.drops).reduce(|sum, drops| sum + drops)?;
        let totals = self.streamed.as_ref()?.summary.totals.iter();
        let here =
            totals.filter(|total| total.why.function.as_deref() == function.split('.').next());
        let traced: u64 = here.map(|total| total.drops).sum();
        (traced > decided).then(|| {
            format!(
                "{function} made {}, but its jumps account for {}. One jump may drop several \
                 packets, or its module was loaded anew, or the rest came by a jump table.",
                count(traced, "drop"),
                number(decided)
            )
        })
    }

    fn blocks(&self) -> Vec<Block> {
        let summary = self.streamed.as_ref().map(|streamed| &streamed.summary);
        let blocks = [
            self.streamed.as_ref().map(Streamed::drops),
            summary.and_then(|summary| summary.paths.as_ref()).map(paths),
            summary.and_then(|summary| summary.queues.as_deref()).map(queues),
            self.branches.as_ref().map(branches),
        ];
        blocks.into_iter().flatten().collect()
    }
}

impl Section for TraceSection {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let mut keys = Vec::new();
        if let Some(streamed) = &self.streamed {
            let Summary { totals, healthy_hidden, paths, queues } = &streamed.summary;
            let mut trace = json!({
                "drops": streamed.sum(|total| total.drops),
                "packets": streamed.sum(|total| total.packets),
                "left_out": streamed.sum(|total| total.left_out),
                "healthy_hidden": healthy_hidden,
                "totals": totals,
            });
            if let Some((_, packets)) = streamed.written {
                trace["written"] = packets.into();
            }
            if let Some((events, more)) = &streamed.events {
                trace["events"] = events.iter().flat_map(|text| text.parse::<Value>()).collect();
                trace["more_events"] = (*more).into();
            }
            keys.push(("trace", trace));
            keys.extend(paths.iter().map(|paths| ("paths", json!(paths))));
            keys.extend(queues.iter().map(|queues| ("sockets", json!(queues))));
        }
        keys.extend(self.branches.iter().map(|branches| ("branches", json!(branches))));
        keys
    }

    fn text(&self, out: &mut Terminal) {
        for Block { headline, columns, rows, details, notes } in self.blocks() {
            out.paragraph((PLAIN, ""), (BOLD, &headline));
            let more = rows.len().saturating_sub(ROWS_IN_TERMINAL);
            if !rows.is_empty() {
                out.table(&columns, rows.into_iter().take(ROWS_IN_TERMINAL));
            }
            if more > 0 {
                out.line(&[(DIM, &format!("and {more} more (--json, --html)"))]);
            }
            notes.iter().for_each(|note| out.paragraph((PLAIN, ""), (DIM, note)));
            for (heading, lines) in details {
                out.gap();
                out.paragraph((PLAIN, ""), (PLAIN, &heading));
                lines.iter().for_each(|line| out.line(&[(PLAIN, "    "), (PLAIN, line)]));
            }
            out.gap();
        }
    }

    fn html(&self) -> Markup {
        html! {
            @for Block { headline, columns, rows, details, notes } in self.blocks() {
                h2 { (headline) }
                @if !rows.is_empty() {
                    table {
                        tr { @for (title, align) in &columns { th.num[*align == Right] { (title) } } }
                        @for row in rows {
                            tr { @for (cell, (_, align)) in row.iter().zip(&columns) {
                                td.num[*align == Right] { (cell) }
                            } }
                        }
                    }
                }
                @for (heading, lines) in details { p { (heading) } pre { (lines.join("\n")) } }
                @for note in notes { p.muted { (note) } }
            }
        }
    }
}
