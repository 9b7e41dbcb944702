//! Reads the output of other tools, as people paste it, into recordings.
//!
//! Every line is offered to each format in turn, so formats are known by content and may be mixed.
//! A command line above them only lends what the output lacks: a device, a namespace, a host.

mod bonding;
mod command;
mod ethtool;
mod evidence;
mod facts;
mod ifconfig;
mod infer;
mod ip_link;
mod json;
mod kernel_log;
mod load_tests;
mod ping;
mod proc_tables;
mod protocols;
mod samples;
mod sockets;
mod system;
mod tc;
mod trace_events;
mod unwrap;
mod words;

#[cfg(test)]
mod tests;

use serde::Serialize;

pub use evidence::could_show_loss;
pub use infer::kind_of;

use self::command::Command;
use self::facts::{Facts, Format, Owner};
use super::clean::{self, Line};
use crate::model::{Device, Origin, Recording};

/// Longer texts are taken to be written by machines, which wrap no lines.
const LONGEST_REPAIRED: usize = 1 << 20;
const UNREAD_LINES_KEPT: usize = 200;
const UNREAD_CHARACTERS_KEPT: usize = 160;
const MOST_HOSTS: usize = 1000;

/// A line that no format understood.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Unread {
    pub origin: String,
    pub text: String,
}

#[derive(Debug, Default)]
pub struct Parsed {
    /// One for each host that prompts name.
    pub recordings: Vec<Recording>,
    /// The first of them.
    pub unread: Vec<Unread>,
    pub unread_count: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("it holds more than the limit of {} counters, devices and sockets", crate::text::number(facts::MOST_FACTS as u64))]
pub struct TooManyFacts;

/// Gathers any number of texts. The same counter in a later one is a later sample.
#[derive(Default)]
pub struct TextReader {
    /// The host that lines are about now.
    facts: Facts,
    other_hosts: Vec<Facts>,
    command: Command,
    state: State,
    file: String,
    line: usize,
    /// Everything was read at one moment, as in an sosreport: repeats are no samples.
    one_moment: bool,
    understood: u64,
    parsed: Parsed,
}

/// What the lines so far say about the next. A prompt or a new file clears it.
#[derive(Default)]
struct State {
    device: Option<usize>,
    /// The rest belongs to a file that is known and tells nothing of loss.
    skipping: bool,
    bonding: bonding::State,
    ethtool: ethtool::State,
    ip_link: ip_link::State,
    json: json::State,
    load_test: load_tests::State,
    protocols: protocols::State,
    sockets: sockets::State,
    tables: proc_tables::State,
    qdisc: tc::State,
    trace: trace_events::State,
}

/// A trimmed line, and its words.
struct Row<'a> {
    text: &'a str,
    words: Vec<&'a str>,
}

/// Each takes a line if it is of its format. Those that accept the least come first.
const FORMATS: &[fn(&mut TextReader, &Row) -> Option<()>] = &[
    json::read,
    trace_events::read,
    kernel_log::read,
    bonding::read,
    proc_tables::read,
    ip_link::read,
    ifconfig::read,
    tc::read,
    sockets::read,
    load_tests::read,
    ping::read,
    protocols::read,
    system::read,
    ethtool::read,
];

impl TextReader {
    /// For files that were all written at one moment.
    pub fn of_one_moment() -> Self {
        Self { one_moment: true, ..Self::default() }
    }

    /// Starts a file. `source` is the command that wrote it, or its path on the host.
    pub fn begin(&mut self, name: &str, source: &str) {
        self.file = name.to_owned();
        self.line = 0;
        self.start_command(Command::parse(source));
    }

    /// Reads the file's next piece, which must end at the end of a line.
    /// Returns how many lines of data have been understood so far, in all files.
    pub fn read(&mut self, text: &str) -> Result<u64, TooManyFacts> {
        let first = self.line;
        let lines = clean::lines(text).map(|line| Line { number: first + line.number, ..line });
        if first == 0 && text.len() <= LONGEST_REPAIRED && !self.one_moment {
            unwrap::repair(lines.collect(), &self.command).iter().for_each(|line| self.take(line));
        } else {
            lines.for_each(|line| self.take(&line));
        }
        let facts: usize = self.other_hosts.iter().chain([&self.facts]).map(Facts::size).sum();
        if facts > facts::MOST_FACTS { Err(TooManyFacts) } else { Ok(self.understood) }
    }

    /// Reads one line of a log that was searched for the causes' log lines.
    pub fn read_log_line(&mut self, number: usize, text: &str) {
        self.line = number;
        self.offer(&clean::clean(text));
    }

    pub fn understood(&self) -> u64 {
        self.understood
    }

    pub fn finish(mut self) -> Parsed {
        self.start_command(Command::default());
        let hosts = self.other_hosts.into_iter().chain([self.facts]).filter(|facts| facts.has_data);
        let mut hosts: Vec<Facts> = hosts.collect();
        hosts.sort_by(|a, b| a.recording.host.name.cmp(&b.recording.host.name));
        Parsed {
            recordings: hosts.into_iter().map(samples::into_recording).collect(),
            ..self.parsed
        }
    }

    fn take(&mut self, line: &Line) {
        self.line = line.number;
        if self.offer(&line.text) {
            return;
        }
        self.parsed.unread_count += 1;
        if self.parsed.unread.len() < UNREAD_LINES_KEPT {
            let text = line.text.trim().chars().take(UNREAD_CHARACTERS_KEPT).collect();
            self.parsed.unread.push(Unread { origin: self.origin().into_owned(), text });
        }
    }

    /// Says whether the line was understood.
    fn offer(&mut self, text: &str) -> bool {
        let text = text.trim();
        if text.is_empty() {
            proc_tables::end_table(self);
            return true;
        }
        if self.facts.size() > facts::MOST_FACTS {
            return true;
        }
        if !self.state.json.is_open()
            && let Some((host, command)) = command::prompt(text)
        {
            // `# rx_dropped: 48` is output that someone commented out.
            if host.is_none()
                && !command.is_known
                && self.read_data(text.trim_start_matches(['#', ' ']))
            {
                return true;
            }
            self.start_command(command);
            host.inspect(|host| self.switch_host(host));
            return true;
        }
        self.state.skipping
            || self.read_data(text)
            || words::is_filler(text)
            || words::without_prefix(text).is_some_and(|rest| self.read_data(rest))
    }

    fn read_data(&mut self, text: &str) -> bool {
        let row = Row { text, words: text.split_ascii_whitespace().collect() };
        let is_data =
            !row.words.is_empty() && FORMATS.iter().any(|read| read(self, &row).is_some());
        // JSON is understood only once it is whole.
        let has_facts = is_data && !self.state.json.is_open();
        self.understood += u64::from(has_facts);
        self.facts.has_data |= has_facts;
        is_data
    }

    fn start_command(&mut self, command: Command) {
        proc_tables::end_table(self);
        self.state = State::default();
        self.facts.listing += 1;
        self.facts.interval_s = command.interval_s.or(self.facts.interval_s);
        self.facts.enter(command.netns.as_deref());
        self.command = command;
    }

    fn switch_host(&mut self, name: &str) {
        let is_it = |facts: &Facts| facts.prompt.as_deref().is_none_or(|known| known == name);
        if !is_it(&self.facts) && self.other_hosts.len() < MOST_HOSTS {
            let known = self.other_hosts.iter().position(is_it);
            let next = known.map(|index| self.other_hosts.swap_remove(index)).unwrap_or_default();
            self.other_hosts.push(std::mem::replace(&mut self.facts, next));
            self.start_command(self.command.clone());
        }
        self.facts.prompt = Some(name.to_owned());
        self.facts.recording.host.name.get_or_insert_with(|| name.to_owned());
    }

    fn origin(&self) -> Origin {
        format!("{}:{}", self.file, self.line).into()
    }

    fn count(&mut self, format: Format, owner: Owner, name: &str, value: u64) {
        let origin = self.origin();
        self.facts.count(format, owner, name, value, origin, self.one_moment);
    }

    /// Makes this the device that the next lines are about.
    fn select_device(&mut self, name: &str) -> &mut Device {
        let index = self.facts.device_index(name);
        self.state.device = Some(index);
        self.facts.device(index)
    }

    /// The device of the last heading, else of the command, else the one without a name.
    fn current_device(&mut self) -> usize {
        self.state.device.unwrap_or_else(|| {
            self.facts.device_index(self.command.device.as_deref().unwrap_or(""))
        })
    }

    fn device_facts(&mut self) -> &mut Device {
        let index = self.current_device();
        self.facts.device(index)
    }

    fn count_link(&mut self, format: Format, name: &str, value: u64) {
        let device = self.current_device();
        self.count(format, Owner::Link(device), name, value);
    }
}
