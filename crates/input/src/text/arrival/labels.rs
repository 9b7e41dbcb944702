//! The name before each line: `hv1: ` of pdsh, `web-1  | ` of compose, `[pod/web/app] ` of kubectl.

use std::collections::HashMap;
use std::rc::Rc;

use super::{TRIED_LINES, first_word, is_digits, keep_end, outputs, understood};
use crate::clean::Line;
use crate::text::words::{integer, starts_with_any};
use crate::text::{MOST_HOSTS, command};

/// What people and loops put before a line, apart from hosts; with any number after it.
const OTHER_NAMES: &[&str] = &[
    "after", "before", "bond", "br", "cpu", "em", "eth", "ib", "kernel", "lo", "note", "port",
    "queue", "run", "rx", "rxq", "sample", "t", "tap", "team", "tun", "tx", "txq", "vlan", "vnet",
];
const DEVICE_STARTS: &[&str] = &["eno", "enp", "enP", "ens", "enx", "veth"];

struct Label<'a> {
    name: &'a str,
    rest: &'a str,
    /// No tool's own output looks like it.
    is_certain: bool,
}

/// Says whether it took any off.
pub fn strip(lines: &mut [Line]) -> bool {
    if !lines.iter().any(|line| label(line).is_some_and(|it| it.is_certain || is_telling(it.rest)))
    {
        return false;
    }
    let (mut has_stripped, mut trials_left) = (false, 2 * MOST_HOSTS);
    for output in outputs(lines, |line| label(line).is_some()) {
        let hosts = hosts(output, &mut trials_left);
        for line in output.iter_mut().filter(|_| !hosts.is_empty()) {
            let Some(Label { name, rest, .. }) = label(line) else { continue };
            let (Some(host), length) = (hosts.get(name), rest.len()) else { continue };
            line.host = Some(host.clone());
            keep_end(line, length);
            has_stripped = true;
        }
    }
    has_stripped
}

/// The labels that are hosts.
fn hosts(lines: &[Line], trials_left: &mut usize) -> HashMap<String, Rc<str>> {
    if !lines.iter().any(|line| label(line).is_some()) {
        return HashMap::new();
    }
    let command = command::prompt(lines[0].text.trim()).filter(|_| label(&lines[0]).is_none());
    let is_remote = command.as_ref().is_some_and(|(_, command)| command.remote.is_some());
    let is_local = !is_remote && command.is_some_and(|(_, command)| command.is_known);
    let mut by_name: HashMap<&str, Vec<(&str, Label)>> = HashMap::new();
    for (line, label) in lines.iter().filter_map(|line| Some((line, label(line)?))) {
        let own = by_name.entry(label.name).or_default();
        own.extend((own.len() < TRIED_LINES).then_some((&*line.text, label)));
    }
    let may_try = by_name.len() <= *trials_left;
    by_name.retain(|name, own| {
        let rests = || own.iter().map(|(_, label)| label.rest);
        let is_plain_word = name.chars().all(char::is_alphabetic);
        if own[0].1.is_certain {
            return true;
        }
        if !may_try || is_local || !rests().any(is_telling) {
            return false;
        }
        *trials_left -= 1;
        let (with, without) = (understood(own.iter().map(|it| it.0)), understood(rests()));
        // A counter, a log's line and a test's can be read behind anything.
        let is_whole = |rest: &str| {
            rest.trim_start().starts_with('[')
                || rest.rsplit_once(": ").is_some_and(|(_, value)| integer(value.trim()).is_some())
        };
        (is_remote || !is_plain_word || own.len() > 1)
            && (without > with || without == with && without > 0 && rests().any(is_whole))
    });
    by_name.into_keys().map(|name| (name.to_owned(), name.into())).collect()
}

/// More than the value of a line `name: value`.
fn is_telling(rest: &str) -> bool {
    rest.trim().contains([' ', '\t'])
}

fn label(line: &Line) -> Option<Label<'_>> {
    let (first, rest) = first_word(&line.text);
    if let Some(path) = first.strip_prefix("[pod/").and_then(|path| path.strip_suffix(']')) {
        return Some(Label { name: path.split('/').next()?, rest, is_certain: true });
    }
    if let Some(name) = first.strip_suffix(':') {
        let is_host = line.host.is_none()
            && !name.contains('_')
            && command::is_host_name(name)
            && !starts_with_any(name, DEVICE_STARTS)
            && !OTHER_NAMES.iter().any(|other| {
                name.trim_end_matches(|c: char| !c.is_alphabetic()).eq_ignore_ascii_case(other)
            });
        return is_host.then_some(Label { name, rest, is_certain: false });
    }
    let ("|", rest) = first_word(rest) else { return None };
    let is_replica = first.rsplit_once(['-', '_']).is_some_and(|(_, number)| is_digits(number));
    let is_host = command::is_host_name(first)
        && !command::is_tool(first)
        && super::envelopes::ansible_heading(&line.text).is_none();
    is_host.then_some(Label { name: first, rest, is_certain: is_replica })
}
