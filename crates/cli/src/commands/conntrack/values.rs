//! The values of flags, as people type them, and lengths of time as people read them.

use std::ops::RangeInclusive;

use dropsleuth_conntrack::{Nanos, SECOND, seconds};
use dropsleuth_core::text::number;

use crate::window::parse_duration;

const LONGEST: Nanos = 366 * 86_400 * SECOND;

/// Takes out the separators of `131,072` and `131_072`, but not a decimal comma.
fn ungrouped(text: &str) -> String {
    let is_grouped = text.trim().split(',').skip(1).all(|group| group.len() == 3);
    text.trim().replace(|c| c == '_' || (c == ',' && is_grouped), "")
}

pub fn whole<const MOST: u32>(text: &str) -> Result<u32, String> {
    let value = ungrouped(text).parse().ok().filter(|value| (1..=MOST).contains(value));
    value.ok_or_else(|| format!("it must be a whole number from 1 to {}", number(MOST.into())))
}

pub fn rate(text: &str) -> Result<f64, String> {
    let value = ungrouped(text).parse().ok().filter(|&rate| rate > 0.0 && rate <= 1e9);
    value.ok_or_else(|| "it must be a number above 0 and up to a billion".into())
}

pub fn time(text: &str) -> Result<Nanos, String> {
    let time = parse_duration(text)?.as_nanos() as Nanos;
    if time > LONGEST { Err("it must be a year at most".into()) } else { Ok(time) }
}

pub fn time_or_zero(text: &str) -> Result<Nanos, String> {
    let is_zero = text.trim().parse() == Ok(0.0)
        || humantime::parse_duration(text).is_ok_and(|time| time.is_zero());
    if is_zero { Ok(0) } else { time(text) }
}

pub fn share(text: &str) -> Result<f64, String> {
    let (digits, whole) =
        text.trim().strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
    let share = digits.trim().parse().ok().map(|value: f64| value / whole);
    share
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or_else(|| "write a share below the whole, such as 0, 0.001 or 0.1%".into())
}

pub fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let port = |port: &str| port.trim().parse().ok().filter(|&port: &u16| port > 0);
    let range = text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?));
    range.filter(|range| !range.is_empty()).ok_or_else(|| "write a range such as 1024-65535".into())
}

/// `250 ms`, `13.1 s`, `3,600 s`.
pub fn readable(time: Nanos) -> String {
    let tenths = |value: f64| (value * 10.0).round() / 10.0;
    match seconds(time) {
        0.0 => "0 s".into(),
        value @ ..0.001 => format!("{} us", tenths(value * 1e6)),
        value @ ..1.0 => format!("{} ms", tenths(value * 1e3)),
        value @ ..1000.0 => format!("{} s", tenths(value)),
        value => format!("{} s", number(value.round() as u64)),
    }
}
