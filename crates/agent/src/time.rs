//! Times as users write and read them. Inside, they are microseconds since the Unix epoch.

use std::time::{Duration, SystemTime};

use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

pub const SECOND: u64 = 1_000_000;
pub(crate) const MINUTE: u64 = 60 * SECOND;
pub const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;

/// A bare number above this is a Unix time, not a number of seconds ago.
const FIRST_UNIX_TIME: f64 = 1e9;
/// The end of the year 9999, the last that RFC 3339 can spell.
const LAST: u64 = 253_402_300_799 * SECOND;

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, micros)
}

pub fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

pub fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

pub fn from_seconds(seconds: f64) -> u64 {
    (seconds * 1e6).round() as u64
}

/// Moves times along with a clock that was set ahead by `step`.
pub(crate) fn shift<'a>(times: impl IntoIterator<Item = &'a mut u64>, step: i64) {
    times.into_iter().for_each(|time| *time = time.saturating_add_signed(step));
}

/// [`shift`] for times in seconds.
pub(crate) fn shift_seconds<'a>(times: impl IntoIterator<Item = &'a mut f64>, step: i64) {
    for time in times {
        *time = seconds(from_seconds(*time).saturating_add_signed(step));
    }
}

/// `2026-03-01T14:05:09Z`.
pub(crate) fn rfc3339(time: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_micros(time.min(LAST));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// `2026-03-01 14:05:09`, in UTC.
pub fn readable(time: u64) -> String {
    rfc3339(time).replace('T', " ").replace('Z', "")
}

/// `45s`, `2m 30s`, `3days 4h`: the two largest units.
pub fn span(micros: u64) -> String {
    let rounded = Duration::from_secs((micros.saturating_add(SECOND / 2) / SECOND).max(1));
    humantime::format_duration(rounded).to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// `back by 2h`.
pub(crate) fn step(step: i64) -> String {
    format!("{} by {}", if step < 0 { "back" } else { "forward" }, span(step.unsigned_abs()))
}

/// One end of a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Ago(u64),
    At(u64),
}

impl Moment {
    pub fn resolve(self, now: u64) -> u64 {
        match self {
            Moment::Ago(span) => now.saturating_sub(span),
            Moment::At(time) => time.min(LAST),
        }
    }
}

impl std::fmt::Display for Moment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Moment::Ago(span) => write!(f, "{span}us"),
            Moment::At(time) => write!(f, "@{}", seconds(time)),
        }
    }
}

impl std::str::FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let number = |text: &str| text.parse().ok().filter(|n: &f64| n.is_finite() && *n >= 0.0);
        let ago = text.trim_end_matches("ago").trim_start_matches('-');
        if text == "now" {
            Some(Moment::Ago(0))
        } else if let Some(unix) = text.strip_prefix('@') {
            number(unix).map(from_seconds).map(Moment::At)
        } else if let Some(number) = number(&text) {
            let moment = if number < FIRST_UNIX_TIME { Moment::Ago } else { Moment::At };
            Some(moment(from_seconds(number)))
        } else if let Ok(span) = humantime::parse_duration(ago) {
            Some(Moment::Ago(micros(span)))
        } else {
            date(&text.to_uppercase()).map(Moment::At)
        }
        .ok_or_else(|| {
            "write how long ago (15m, 2h, 7d) or a time in UTC (2026-03-01 14:05)".into()
        })
    }
}

/// RFC 3339, of which the zone, the seconds or the whole time of day may be left out.
fn date(text: &str) -> Option<u64> {
    let text = text.trim_end_matches("UTC").trim_end_matches('Z').trim_end();
    let text = text.replace(" +", "+").replace(" -", "-");
    let pieces = Pieces::parse(&text).ok().filter(|it| it.time_zone_annotation().is_none())?;
    let local = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    let time = pieces.to_numeric_offset().unwrap_or(Offset::UTC).to_timestamp(local).ok()?;
    time.as_microsecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_read_as_people_write_it() {
        let at = Moment::At(1_772_373_900 * SECOND);
        let dates = [
            "2026-03-01 14:05",
            "2026-03-01T14:05:00Z",
            "2026-03-01 14:05:00 UTC",
            "2026-03-01T09:35:00-04:30",
            "2026-03-01 15:05 +0100",
            "2026-03-01 14:05:00.000 z",
            "1772373900",
            &at.to_string(),
        ];
        for text in dates {
            assert_eq!(text.parse(), Ok(at), "{text}");
        }
        assert_eq!("2026-03-01".parse(), Ok(Moment::At(1_772_323_200 * SECOND)));
        for text in ["1h", " 1H ", "60m ago", "-1h", "3600", &Moment::Ago(HOUR).to_string()] {
            assert_eq!(text.parse(), Ok(Moment::Ago(HOUR)), "{text}");
        }
        for text in [
            "",
            "soon",
            "nan",
            "2026-13-01",
            "1969-12-31",
            "2026-03-01 14:05[Asia/Tokyo]",
            "1 parsec",
        ] {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }
}
