//! Line numbers, as `cat -n`, `nl` and editors print them.

use super::{first_word, is_digits, keep_end, understood};
use crate::clean::Line;

/// Says whether it took any off.
pub fn strip(lines: &mut [Line]) -> bool {
    let follows = |before: &Line, line: &Line| {
        split(before).zip(split(line)).is_some_and(|((before, _), (next, _))| next == before + 1)
    };
    let mut has_stripped = false;
    for run in lines.chunk_by_mut(follows) {
        let rests = || run.iter().filter_map(|line| Some(split(line)?.1));
        let is_cat = split(&run[0]).is_some() && run[0].text.find('\t') == Some(6);
        // Some tables number their own rows.
        let is_better = || understood(rests()) > understood(run.iter().map(|line| &*line.text));
        if is_cat && run[0].text.starts_with(' ') || run.len() > 2 && is_better() {
            has_stripped = true;
            for line in run {
                keep_end(line, split(line).map_or(0, |(_, rest)| rest.len()));
            }
        }
    }
    has_stripped
}

fn split(line: &Line) -> Option<(u64, &str)> {
    let (number, rest) = first_word(&line.text);
    let number: u32 = Some(number).filter(|number| is_digits(number))?.parse().ok()?;
    Some((number.into(), rest))
}
