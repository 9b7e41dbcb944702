//! Joins lines that a terminal or a mail program broke in two.
//!
//! No rule on lengths alone can tell a wrapped line from a table's row, so each block is read in
//! several ways, and the way that leaves the least unread wins.

use std::cmp::Reverse;

use super::command::{self, Command};
use super::{Line, TextReader};

/// Nobody wraps narrower than this, and mail rarely wider than the other.
const NARROWEST: usize = 40;
const MAIL_WIDTH: usize = 72;

pub fn repair(lines: Vec<Line>, command: &Command) -> Vec<Line> {
    let widest = lines.iter().map(width).max().unwrap_or(0);
    if widest < NARROWEST {
        return lines;
    }
    let mut repaired = Vec::with_capacity(lines.len());
    for block in lines.chunk_by(|before, line| {
        !(before.text.is_empty()
            || before.host != line.host && line.host.is_some()
            || command::prompt(line.text.trim()).is_some())
    }) {
        let unread = unread_lines(block, command);
        if !unread.contains(&true) {
            repaired.extend_from_slice(block);
            continue;
        }
        let own_widest = block.iter().map(width).max().unwrap_or(0).max(NARROWEST);
        let ways = [
            block.to_vec(),
            join_cut(block, own_widest),
            join_folded(block, &unread, own_widest),
            join_folded(block, &unread, own_widest.min(MAIL_WIDTH)),
        ];
        let cost = |way: &Vec<Line>| {
            let unread =
                way.iter().zip(unread_lines(way, command)).filter(|(_, is_unread)| *is_unread);
            let letters: usize = unread
                .map(|(line, _)| line.text.split_whitespace().map(str::len).sum::<usize>())
                .sum();
            (letters, Reverse(way.len()))
        };
        repaired.extend(ways.into_iter().min_by_key(cost).unwrap_or_default());
    }
    repaired
}

fn width(line: &Line) -> usize {
    line.text.chars().count()
}

fn unread_lines(block: &[Line], command: &Command) -> Vec<bool> {
    let mut trial = TextReader::default();
    trial.begin_block(command.clone());
    block.iter().map(|line| !trial.offer(&line.text)).collect()
}

fn join(block: &[Line], glue: impl Fn(usize) -> Option<&'static str>) -> Vec<Line> {
    let mut joined: Vec<Line> = Vec::new();
    for (index, line) in block.iter().enumerate() {
        match joined
            .last_mut()
            .filter(|_| !line.text.is_empty())
            .and_then(|last| Some((last, glue(index)?)))
        {
            Some((last, glue)) => last.text.extend([glue, &line.text]),
            None => joined.push(line.clone()),
        }
    }
    joined
}

/// A terminal cuts at its last column, even inside a word. A blank in that column is lost.
fn join_cut(block: &[Line], columns: usize) -> Vec<Line> {
    join(block, |index| match columns - width(&block[index - 1]) {
        0 => Some(""),
        1 => Some(" "),
        _ => None,
    })
}

/// Mail breaks at a blank, where the next word would not fit.
fn join_folded(block: &[Line], unread: &[bool], columns: usize) -> Vec<Line> {
    join(block, |index| {
        let next = block[index].text.split_whitespace().next()?;
        let had_no_room = width(&block[index - 1]) + 1 + next.len() > columns;
        let is_heading = next.ends_with(':');
        // The second half of a line can look whole by itself, but the first half alone cannot be prose.
        let is_broken = unread[index] || unread[index - 1] && !is_heading;
        (had_no_room && is_broken && !(is_heading && next.starts_with(char::is_uppercase)))
            .then_some(" ")
    })
}
