//! Tables with a row for each CPU or device: `/proc/net`, `conntrack -S`, `ovs-dpctl show`.

use std::collections::BTreeMap;

use dropsleuth_core::model::{Counters, SoftnetCpu, step};
use dropsleuth_core::parse::procfs::{self, StatTable};

use crate::text::block::{Block, Reader, Row};
use crate::text::facts::{Format, Owner};
use crate::text::words::{integer, number_after, only_if, starts_with_any, value_of};

/// The first lines of files that are known, and tell nothing of loss.
const IGNORED_FILES: &[&str] = &[
    "IP address       HW type",
    "IP Virtual Server",
    "Total Incoming Outgoing",
    "protocol  size sockets",
    "ifIndex",
];
const OVS_LINES: &[&str] = &["flows:", "masks:", "port ", "cache:", "caches:", "masks-cache:"];
const MOST_CPUS: usize = 8192;

#[derive(Default)]
pub struct Tables {
    softnet_row: u32,
    /// The first CPU's row of softnet_stat.
    softnet_first: Counters,
    /// Something else has come since the last row, so another sample may begin.
    is_interrupted: bool,
    /// A file of /proc/net/stat so far, and the line that it began on.
    stat_table: Option<(Vec<String>, usize)>,
    /// `conntrack -S` so far: the last CPU, the sums, and the line that it began on.
    conntrack: Option<(u64, BTreeMap<String, u64>, usize)>,
    /// The CPU columns of /proc/interrupts.
    cpus: Option<usize>,
    datapath: bool,
}

impl Reader for Tables {
    fn read(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        if self.stat_row(row).or_else(|| self.conntrack_row(block, row)).is_some() {
            return Some(());
        }
        let is_hex =
            row.words[0].len() >= 8 && row.words[0].bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_remark = row.words.len() > 2
            && !row.text.contains(['/', '_'])
            && !row.text.contains(|c: char| c.is_ascii_digit());
        let was_interrupted = std::mem::replace(&mut self.is_interrupted, true);
        if !is_remark {
            self.end_table(block);
        }
        if is_hex && let Some(cpu) = self.softnet_cpu(row, was_interrupted) {
            count_all(block, Format::Procfs, Owner::Softnet(cpu.cpu), &cpu.stats);
        } else if StatTable::from_header(row.text).is_some() && row.words.len() > 8 {
            self.stat_table = Some((vec![row.text.to_owned()], block.line));
        } else if let Some((name, stats)) = procfs::dev_line(row.text, "")
            .filter(|(name, _)| !name.contains(' ') && !name.starts_with(char::is_uppercase))
        {
            let device = block.facts.device_index(name);
            count_all(block, Format::Procfs, Owner::Link(device), &stats);
        } else if starts_with_any(row.text, IGNORED_FILES) {
            block.skipping = true;
        } else if !(row.text.starts_with("Inter-|") || row.words.starts_with(&["face", "|bytes"])) {
            return sockstat(block, row)
                .or_else(|| self.datapath(block, row))
                .or_else(|| self.interrupts(block, row));
        }
        Some(())
    }

    fn end_table(&mut self, block: &mut Block) {
        self.is_interrupted = true;
        let line = block.line;
        if let Some((_, sums, first_line)) = self.conntrack.take() {
            block.line = first_line;
            count_all(block, Format::Detailed, Owner::Conntrack, &Counters::from_values("", sums));
        }
        if let Some((lines, first_line)) = self.stat_table.take()
            && let Some(table) = StatTable::from_text(&lines.join("\n"))
        {
            block.line = first_line;
            if table.get("insert_failed").is_some() {
                block.facts.namespace().conntrack.get_or_insert_default().entries =
                    table.get("entries");
                count_all(block, Format::Procfs, Owner::Conntrack, &table.conntrack_stats(""));
            } else {
                let name =
                    if block.command.path_holds("ndisc") { "ndisc_cache" } else { "arp_cache" };
                count_all(
                    block,
                    Format::Procfs,
                    Owner::Neighbours(name),
                    &table.neighbour_stats(""),
                );
            }
        }
        block.line = line;
    }
}

impl Tables {
    /// Older kernels do not number the rows. After a break, the table begins anew only with one
    /// that could be a later reading of its first.
    fn softnet_cpu(&mut self, row: &Row, was_interrupted: bool) -> Option<SoftnetCpu> {
        let stats = procfs::softnet_line(row.text, 0, "")?.stats;
        let is_later = |name| {
            let pair = self.softnet_first.get(name).zip(stats.get(name));
            pair.is_none_or(|(before, after)| after >= before || step(before, after) > after)
        };
        let processed = |stats: &Counters| stats.get("processed").unwrap_or(0);
        let begins = was_interrupted
            && ["processed", "dropped", "time_squeeze"].into_iter().all(is_later)
            && processed(&stats) / 100 <= processed(&self.softnet_first).max(1000);
        if begins || self.softnet_row == 0 {
            (self.softnet_row, self.softnet_first) = (0, stats);
        }
        (self.softnet_row, self.is_interrupted) = (self.softnet_row + 1, false);
        procfs::softnet_line(row.text, self.softnet_row - 1, "")
    }

    fn stat_row(&mut self, row: &Row) -> Option<()> {
        let (lines, _) = self.stat_table.as_mut()?;
        only_if(lines.len() <= MOST_CPUS && StatTable::from_header(&lines[0])?.add_row(row.text))?;
        lines.push(row.text.to_owned());
        Some(())
    }

    fn conntrack_row(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        only_if(row.text.contains("drop=") || row.text.contains("insert_failed="))?;
        let pairs: Vec<(&str, u64)> = row
            .words
            .iter()
            .map(|word| {
                word.split_once('=').and_then(|(name, value)| Some((name, integer(value)?)))
            })
            .collect::<Option<_>>()?;
        let cpu = pairs.iter().find(|(name, _)| *name == "cpu").map(|(_, cpu)| *cpu);
        if self.conntrack.as_ref().zip(cpu).is_some_and(|((last, ..), cpu)| cpu <= *last) {
            self.end_table(block);
        }
        let (last, sums, _) = self.conntrack.get_or_insert((0, BTreeMap::new(), block.line));
        *last = cpu.unwrap_or(0);
        for (name, value) in pairs.into_iter().filter(|(name, _)| *name != "cpu").take(20) {
            let sum = sums.entry(name.to_owned()).or_default();
            *sum = sum.saturating_add(value);
        }
        Some(())
    }

    fn datapath(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        let text = row.text.to_lowercase();
        if text.starts_with("lookups:") {
            let words: Vec<&str> =
                text.split([' ', ':', '\t']).filter(|word| !word.is_empty()).collect();
            for name in ["hit", "missed", "lost"] {
                block.count(Format::Detailed, Owner::Ovs, name, number_after(&words, name)?);
            }
        } else if !(text.starts_with("system@") || text.starts_with("netdev@")) {
            only_if(self.datapath && starts_with_any(&text, OVS_LINES))?;
            // With -s, a port's counters follow in ifconfig's layout.
            if let ["port", _, name, ..] = row.words[..] {
                let port = block.select_device(name);
                if row.text.ends_with("(internal)") {
                    port.kind = Some("openvswitch".into());
                }
            }
        }
        self.datapath = true;
        Some(())
    }

    /// `/proc/interrupts` and `/proc/softirqs`.
    fn interrupts(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        if row
            .words
            .iter()
            .all(|word| value_of(&[word], "CPU").is_some_and(|cpu| integer(cpu).is_some()))
        {
            self.cpus = Some(row.words.len());
            block.facts.recording.host.cpus = u32::try_from(row.words.len()).ok();
            return Some(());
        }
        let label = row.words[0].strip_suffix(':')?;
        let counts: Vec<u64> = row.words[1..]
            .iter()
            .map_while(|word| word.parse().ok())
            .take(self.cpus.unwrap_or(MOST_CPUS))
            .collect();
        let is_named_line =
            self.cpus.is_some() && label.starts_with(char::is_uppercase) && label.len() <= 8;
        let is_device_line = integer(label).is_some()
            && (self.cpus.is_some()
                || ["MSI", "APIC", "GIC"].iter().any(|chip| row.text.contains(chip)));
        only_if(!counts.is_empty() && (is_named_line || is_device_line))?;
        if is_device_line {
            block
                .facts
                .interrupts
                .insert(label.parse().ok()?, (row.words[row.words.len() - 1].to_owned(), counts));
        }
        Some(())
    }
}

fn count_all(block: &mut Block, format: Format, owner: Owner, counters: &Counters) {
    counters.iter().for_each(|(name, value)| block.count(format, owner, name, value));
}

fn sockstat(block: &mut Block, row: &Row) -> Option<()> {
    only_if(matches!(row.words.get(1), Some(&("inuse" | "used"))))?;
    let (protocol, levels) = procfs::sockstat_line(row.text)?;
    if let Some((_, pages)) = levels.into_iter().find(|(name, _)| *name == "mem") {
        block.facts.skeleton.levels.set(format!("{}_mem_pages", protocol.to_lowercase()), pages);
    }
    Some(())
}
