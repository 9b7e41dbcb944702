//! The formats of `/proc/net`, a line at a time, so that pasted text can cite each line.
//!
//! Every function answers `None` for a line that is not of its format.

use std::net::{IpAddr, SocketAddr};

use crate::model::{Counters, FRAME_COLUMN, Origin, Socket, SocketKind, SoftnetCpu};

/// A header line of `snmp` or `netstat` and the line of values below it.
///
/// Gives the group and its counters; nstat's name is the two joined, as in `TcpExt` and
/// `ListenDrops`. Settings and levels that these files mix in are left out.
pub fn mib_lines<'a>(header: &'a str, values: &'a str) -> Option<(&'a str, Vec<(&'a str, u64)>)> {
    let (group, names) = header.trim_start().split_once(':')?;
    let values = values.trim_start().strip_prefix(group)?.strip_prefix(':')?;
    let mut values = values.split_ascii_whitespace();
    let mut counters = Vec::new();
    for name in names.split_ascii_whitespace() {
        let value = values.next()?;
        if !name.starts_with(|first: char| first.is_ascii_alphabetic()) {
            return None;
        }
        if is_mib_counter(group, name) {
            counters.push((name, value.parse().ok()?));
        }
    }
    (values.next().is_none() && !counters.is_empty()).then_some((group, counters))
}

fn is_mib_counter(group: &str, name: &str) -> bool {
    !matches!(
        (group, name),
        ("Ip", "Forwarding" | "DefaultTTL")
            | ("Tcp", "RtoAlgorithm" | "RtoMin" | "RtoMax" | "MaxConn" | "CurrEstab")
    )
}

/// A line of `snmp6`: `Udp6RcvbufErrors 12`.
pub fn snmp6_line(line: &str) -> Option<(&str, u64)> {
    let mut words = line.split_ascii_whitespace();
    let (name, value) = (words.next()?, words.next()?);
    let known = ["Ip6", "Icmp6", "Udp6", "UdpLite6"].iter().any(|group| name.starts_with(group));
    (known && words.next().is_none()).then_some((name, value.parse().ok()?))
}

/// A line of `softnet_stat`. `row` stands in for the CPU number that old kernels leave out.
pub fn softnet_line(line: &str, row: u32, origin: impl Into<Origin>) -> Option<SoftnetCpu> {
    const COLUMNS: [(&str, usize); 4] =
        [("processed", 0), ("dropped", 1), ("time_squeeze", 2), ("flow_limit", 10)];
    let columns = hex_columns(line).filter(|columns| columns.len() >= 9)?;
    let values = COLUMNS.iter().filter_map(|&(name, at)| Some((name, *columns.get(at)?)));
    let cpu = columns.get(12).map_or(Some(row), |&cpu| cpu.try_into().ok())?;
    Some(SoftnetCpu { cpu, stats: Counters::from_values(origin, values) })
}

fn hex_columns(line: &str) -> Option<Vec<u64>> {
    let column = |word: &str| u64::from_str_radix(word, 16).ok().filter(|_| word.len() >= 8);
    line.split_ascii_whitespace().map(column).collect()
}

/// A line of `sockstat` or `sockstat6`: the protocol, and levels such as `inuse` and `mem`.
pub fn sockstat_line(line: &str) -> Option<(&str, Vec<(&str, u64)>)> {
    let (protocol, rest) = line.trim_start().split_once(':')?;
    let mut words = rest.split_ascii_whitespace();
    let mut levels = Vec::new();
    while let Some(name) = words.next() {
        levels.push((name, words.next()?.parse().ok()?));
    }
    matches!(levels.first(), Some(("inuse" | "used", _))).then_some((protocol, levels))
}

/// A file of `/proc/net/stat`, summed over its rows, of which there is one for each CPU.
#[derive(Debug, Clone)]
pub struct StatTable<'a> {
    columns: Vec<(&'a str, u64)>,
    rows: usize,
}

impl<'a> StatTable<'a> {
    pub fn from_header(line: &'a str) -> Option<Self> {
        let columns: Vec<_> = line.split_ascii_whitespace().map(|name| (name, 0)).collect();
        (columns.len() > 1 && columns[0].0 == "entries").then_some(Self { columns, rows: 0 })
    }

    /// A whole file.
    pub fn from_text(text: &'a str) -> Option<Self> {
        let mut lines = text.lines();
        let mut table = Self::from_header(lines.next()?)?;
        lines.all(|line| table.add_row(line)).then_some(table)
    }

    /// Adds one CPU's row, and says whether the line was one.
    pub fn add_row(&mut self, line: &str) -> bool {
        let Some(row) = hex_columns(line).filter(|row| row.len() == self.columns.len()) else {
            return false;
        };
        // The table's size is repeated on every row.
        self.columns[0].1 = row[0];
        for ((_, sum), value) in self.columns.iter_mut().zip(row).skip(1) {
            *sum = sum.saturating_add(value);
        }
        self.rows += 1;
        true
    }

    pub fn get(&self, column: &str) -> Option<u64> {
        let found = self.columns.iter().find(|(name, _)| *name == column);
        found.filter(|_| self.rows > 0).map(|(_, sum)| *sum)
    }

    /// The counters of `arp_cache` or `ndisc_cache`.
    pub fn neighbour_stats(&self, origin: impl Into<Origin>) -> Counters {
        let names = ["res_failed", "unresolved_discards", "table_fulls", "forced_gc_runs"];
        Counters::from_values(origin, names.iter().filter_map(|&n| Some((n, self.get(n)?))))
    }

    /// The counters of `nf_conntrack`, under the names of `conntrack -S`.
    pub fn conntrack_stats(&self, origin: impl Into<Origin>) -> Counters {
        const NAMES: [(&str, &str); 9] = [
            ("found", "found"),
            ("invalid", "invalid"),
            ("insert", "insert"),
            ("insert_failed", "insert_failed"),
            ("drop", "drop"),
            ("early_drop", "early_drop"),
            ("error", "icmp_error"),
            ("clash_resolve", "clashres"),
            ("chaintoolong", "chainlength"),
        ];
        let values = NAMES.iter().filter_map(|&(name, column)| Some((name, self.get(column)?)));
        Counters::from_values(origin, values)
    }
}

/// `/proc/uptime`: the seconds since boot, and those that the CPUs idled.
pub fn uptime_line(line: &str) -> Option<u64> {
    let whole = |word: &str| word.split_once('.')?.0.parse().ok();
    let [up, idle] = line.split_ascii_whitespace().collect::<Vec<_>>()[..] else { return None };
    whole(idle).and(whole(up))
}

/// A line of `dev`: the device's name and its statistics under netlink's names.
///
/// The file folds some together: `rx_dropped` includes `rx_missed_errors`, and see [`FRAME_COLUMN`].
pub fn dev_line(line: &str, origin: impl Into<Origin>) -> Option<(&str, Counters)> {
    const COLUMNS: [&str; 16] = [
        "rx_bytes",
        "rx_packets",
        "rx_errors",
        "rx_dropped",
        "rx_fifo_errors",
        FRAME_COLUMN,
        "rx_compressed",
        "multicast",
        "tx_bytes",
        "tx_packets",
        "tx_errors",
        "tx_dropped",
        "tx_fifo_errors",
        "collisions",
        "tx_carrier_errors",
        "tx_compressed",
    ];
    let (name, values) = line.rsplit_once(':')?;
    let values: Vec<u64> =
        values.split_ascii_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
    (values.len() == COLUMNS.len())
        .then(|| (name.trim(), Counters::from_values(origin, COLUMNS.into_iter().zip(values))))
}

/// A line of `udp` or `udp6`, which does not tell the buffer's limit.
pub fn udp_line(line: &str, origin: impl Into<Origin>) -> Option<Socket> {
    let words: Vec<_> = line.split_ascii_whitespace().collect();
    let drops = words.get(12).filter(|_| words.len() == 13)?;
    // Some kernels print the 32 bits as a signed number.
    let drops = u64::from(drops.parse::<i64>().ok()? as u32);
    Some(Socket { drops: Some(drops), ..socket_columns(&words, origin.into())? })
}

/// A listener's line of `tcp` or `tcp6`, which tells neither its backlog nor its drops.
pub fn tcp_listener_line(line: &str, origin: impl Into<Origin>) -> Option<Socket> {
    const LISTEN: &str = "0A";
    let words: Vec<_> = line.split_ascii_whitespace().collect();
    words.get(3).filter(|state| **state == LISTEN)?;
    Some(Socket { kind: SocketKind::TcpListener, ..socket_columns(&words, origin.into())? })
}

/// A connection's line of `tcp` or `tcp6`. Its queue is the unread payload.
pub fn tcp_connection_line(line: &str, origin: impl Into<Origin>) -> Option<Socket> {
    let words: Vec<_> = line.split_ascii_whitespace().collect();
    let socket = socket_columns(&words, origin.into())?;
    socket.remote.is_some().then_some(Socket { kind: SocketKind::Tcp, ..socket })
}

fn socket_columns(words: &[&str], origin: Origin) -> Option<Socket> {
    let (_, queued) = words.get(4)?.split_once(':')?;
    Some(Socket {
        local: Some(socket_address(words[1])?),
        remote: Some(socket_address(words[2])?).filter(|remote| remote.port() != 0),
        queued: Some(u64::from_str_radix(queued, 16).ok()?),
        inode: Some(words.get(9)?.parse().ok()?).filter(|&inode| inode != 0),
        origin,
        ..Socket::default()
    })
}

/// The kernel prints an address as 32-bit words in its own byte order, taken to be ours.
fn socket_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::with_capacity(16);
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
#[path = "procfs_tests.rs"]
mod tests;
