//! Output under a host's heading, or inside JSON: ansible, dshbak, `journalctl -o json`.

use std::rc::Rc;

use serde_json::Value;

use super::first_word;
use crate::clean::{self, Line};
use crate::text::command;
use crate::text::words::starts_with_any;

/// Parsed JSON takes some tens of times the room of its text.
const LONGEST_JSON: usize = 16 << 20;
/// The ends of the keys that hold output. Of several, the first here is read.
const OUTPUT_KEYS: &[&str] = &["stdout", "stdout_lines", "MESSAGE", "msg"];

/// A heading becomes an empty line of its host.
pub fn open(mut lines: Vec<Line>) -> Vec<Line> {
    let mut opened = Vec::with_capacity(lines.len());
    let (mut at, mut searched) = (0, 0);
    while at < lines.len() {
        let (rest, number) = (&lines[at..], lines[at].number);
        let heading = ansible_heading(&rest[0].text);
        let host = heading.map(|(host, _)| host.into()).or(rest[0].host.clone());
        let start = heading.map_or(rest[0].text.trim_start(), |(_, start)| start);
        if at >= searched && start.starts_with('{') {
            let (length, value) = json(start, &rest[1..]);
            let before = opened.len();
            value.inspect(|value| add_outputs(value, host.clone(), number, &mut opened));
            searched = at + length;
            if opened.len() > before {
                at = searched;
                continue;
            }
        }
        if let Some(name) = dshbak_heading(rest) {
            opened.push(Line { number, text: String::new(), host: Some(name.into()) });
            at += 2;
        } else if heading.is_some() {
            add_text(&(start.replace("\\n", "\n") + "\n"), &host, number, &mut opened);
        } else {
            opened.push(std::mem::take(&mut lines[at]));
        }
        at += 1;
    }
    opened
}

/// The host of `hv1 | CHANGED | rc=0 >>` or `ok: [hv1] => {`, and the output that begins on this line.
pub fn ansible_heading(text: &str) -> Option<(&str, &str)> {
    let (first, rest) = first_word(text);
    let host = if ["ok:", "changed:", "fatal:", "failed:"].contains(&first) {
        first_word(rest.strip_prefix('[')?.split_once(']')?.0).0
    } else {
        let status = rest.strip_prefix("| ")?;
        let statuses = ["CHANGED ", "SUCCESS ", "FAILED", "UNREACHABLE!", "success "];
        starts_with_any(status, &statuses).then_some(first)?
    };
    let json = rest.find("=> {").map(|at| &rest[at + 3..]);
    Some((host, rest.split_once("(stdout) ").map(|(_, output)| output).or(json).unwrap_or("")))
}

/// A name, or a range such as `hv[1-3]`, between two rulers. clush adds how many hosts that is.
fn dshbak_heading(lines: &[Line]) -> Option<&str> {
    let is_ruler = |line: &Line| {
        let text = line.text.trim();
        (15..=16).contains(&text.len()) && text.bytes().all(|byte| byte == b'-')
    };
    let [above, name, below, ..] = lines else { return None };
    let (name, count) = (is_ruler(above) && is_ruler(below)).then(|| first_word(&name.text))?;
    let is_host =
        command::is_host_name(&name.replace(['[', ']', ','], "")) && !command::is_tool(name);
    (is_host && (count.trim().is_empty() || count.starts_with('('))).then_some(name)
}

/// How many lines the object that begins with `start` takes, and its value if it holds output.
fn json(start: &str, more: &[Line]) -> (usize, Option<Value>) {
    let (mut text, mut length) = (String::new(), 0);
    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    for line in [start].into_iter().chain(more.iter().map(|line| &*line.text)) {
        for byte in line.bytes() {
            match byte {
                _ if std::mem::take(&mut is_escaped) => {}
                b'\\' => is_escaped = true,
                b'"' => in_string = !in_string,
                b'{' if !in_string => depth += 1,
                b'}' if !in_string => depth -= 1,
                _ => {}
            }
        }
        text.push_str(line);
        length += 1;
        if depth <= 0 || text.len() > LONGEST_JSON {
            break;
        }
    }
    let may_hold_output = depth == 0 && OUTPUT_KEYS.iter().any(|key| text.contains(key));
    (length, may_hold_output.then(|| serde_json::from_str(&text).ok()).flatten())
}

fn add_outputs(value: &Value, host: Option<Rc<str>>, number: usize, lines: &mut Vec<Line>) {
    let Some(object) = value.as_object() else {
        let items = value.as_array().into_iter().flatten();
        return items.for_each(|item| add_outputs(item, host.clone(), number, lines));
    };
    let host = value["_HOSTNAME"].as_str().map(Into::into).or(host);
    let output = OUTPUT_KEYS.iter().filter(|_| !value["results"].is_array()).find_map(|end| {
        object.iter().find(|(key, _)| key.ends_with(end)).and_then(|(_, it)| joined(it, "\n"))
    });
    if let Some(output) = output {
        let command = joined(&value["cmd"], " ").map(|it| format!("$ {}\n", it.replace('\n', ";")));
        return add_text(&(command.unwrap_or_default() + &output + "\n"), &host, number, lines);
    }
    for (key, inner) in object {
        match inner.as_object().filter(|_| key == "hosts") {
            Some(hosts) => hosts
                .iter()
                .for_each(|(name, it)| add_outputs(it, Some(name.as_str().into()), number, lines)),
            None => add_outputs(inner, host.clone(), number, lines),
        }
    }
}

/// A string, or a list of them.
fn joined(value: &Value, glue: &str) -> Option<String> {
    value.as_str().map(str::to_owned).or_else(|| {
        let parts: Option<Vec<&str>> = value.as_array()?.iter().map(Value::as_str).collect();
        Some(parts?.join(glue))
    })
}

fn add_text(text: &str, host: &Option<Rc<str>>, number: usize, lines: &mut Vec<Line>) {
    lines.extend(clean::plain_lines(text).map(|line| Line { number, host: host.clone(), ..line }));
}
