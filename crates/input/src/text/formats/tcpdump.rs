//! tcpdump's text. Only repeated SYNs are judged; the rest needs the capture itself.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use dropsleuth_core::model::Listing;

use crate::text::block::{Block, Reader, Row};
use crate::text::words::{after, only_if, starts_with_any};

/// A copy that comes sooner was recorded twice, not sent again.
const SHORTEST_RETRY_S: f64 = 0.2;
const MOST_FLOWS: usize = 100_000;
const OTHER_LINES: &[&str] = &["tcpdump: listening on", "tcpdump: verbose output", "listening on "];

#[derive(Default)]
pub struct Tcpdump {
    /// Of the last packet. With `-v`, its addresses are on the next line.
    seconds: f64,
    /// When each SYN was last seen, by its ends and sequence number.
    syns: HashMap<String, f64>,
    /// The ends that a RST came back to: some systems try again after a refusal.
    refused: HashSet<String>,
}

impl Reader for Tcpdump {
    fn read(&mut self, block: &mut Block, row: &Row) -> Option<()> {
        let words = &row.words[..];
        let is_packet = words.iter().take(6).any(|word| matches!(*word, "IP" | "IP6"))
            || words.contains(&"ethertype");
        let time = is_packet.then(|| words.iter().take(2).find_map(|word| seconds(word))).flatten();
        self.seconds = time.unwrap_or(self.seconds);
        let Some(&[from, _, to, _, flags]) =
            words.windows(5).find(|it| it[1] == ">" && it[3] == "Flags")
        else {
            return only_if(
                time.is_some() && row.text.contains("proto TCP")
                    || starts_with_any(row.text, OTHER_LINES),
            );
        };
        block.facts.assume("In tcpdump's text only repeated SYNs are judged. Give `dropsleuth pcap` the capture for the rest.");
        let to = to.trim_end_matches(':');
        if self.syns.len() + self.refused.len() >= MOST_FLOWS {
            return None;
        }
        if flags.starts_with("[R") {
            self.refused.insert(format!("{to} {from}"));
        } else if flags.starts_with("[S") && !flags.contains('.') {
            let ends = format!("{from} {to}");
            let syn = format!("{ends} {}", after(words, "seq").unwrap_or_default());
            let before = self.syns.insert(syn, self.seconds);
            if before.is_some_and(|before| self.seconds - before >= SHORTEST_RETRY_S)
                && !self.refused.contains(&ends)
            {
                let (host, port) = to.rsplit_once('.')?;
                // `--redact` finds addresses in any text, but not names.
                let host = host.parse().map(|it: IpAddr| format!("{it} ")).unwrap_or_default();
                block.listed(Listing::RepeatedSyn, None, &format!("{host}port {port}")).value += 1;
            }
        }
        Some(())
    }
}

/// `09:56:34.524592`, or the plain seconds of `-tt`.
fn seconds(word: &str) -> Option<f64> {
    only_if(word.contains('.'))?;
    word.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + part.parse::<f64>().ok()?))
}
