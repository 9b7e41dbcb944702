//! Writes pcapng with nanosecond times.

use std::io::{self, Write};

use super::LinkType;
use super::pcapng::*;

const COMMENT: u16 = 1;
const APPLICATION: u16 = 4;

/// Give it a buffered output: it writes one block at a time.
pub struct Writer<W> {
    output: W,
    block: Vec<u8>,
    interfaces: u32,
    written: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> io::Result<Self> {
        let mut writer = Self { output, block: Vec::new(), interfaces: 0, written: 0 };
        // Version 1.0, and a section of unknown length.
        writer.begin(SECTION, &[BYTE_ORDER, 1, u32::MAX, u32::MAX]);
        writer.end(&[(APPLICATION, b"dropsleuth")])?;
        Ok(writer)
    }

    /// Describes an interface and returns its number. A snap length of 0 means none.
    pub fn interface(&mut self, name: &str, link: LinkType, snap_len: u32) -> io::Result<u32> {
        self.begin(INTERFACE, &[link.0.into(), snap_len]);
        self.end(&[(IF_NAME, name.as_bytes()), (IF_RESOLUTION, &[9])])?;
        self.interfaces += 1;
        Ok(self.interfaces - 1)
    }

    /// `time` is in nanoseconds since 1970. Wireshark shows the comment beside the packet.
    pub fn packet(
        &mut self,
        interface: u32,
        time: i64,
        wire_len: u32,
        data: &[u8],
        comment: Option<&str>,
    ) -> io::Result<()> {
        let ([high, low], len) = (halves(time), data.len() as u32);
        self.begin(PACKET, &[interface, high, low, len, wire_len.max(len)]);
        self.padded(data);
        self.end(comment.map(|text| (COMMENT, text.as_bytes())).as_slice())
    }

    /// Notes when recording began, so that a reader can tell silence from absence.
    pub fn started(&mut self, interface: u32, time: i64) -> io::Result<()> {
        self.statistics(interface, time, STARTED, 0)
    }

    /// Notes when recording ended, and how many packets it had no room for.
    pub fn stopped(&mut self, interface: u32, time: i64, dropped: u64) -> io::Result<()> {
        self.statistics(interface, time, STOPPED, dropped)
    }

    pub fn bytes_written(&self) -> u64 {
        self.written
    }

    /// Flushes, and gives the output back.
    pub fn finish(mut self) -> io::Result<W> {
        self.output.flush()?;
        Ok(self.output)
    }

    fn statistics(&mut self, interface: u32, time: i64, event: u16, drops: u64) -> io::Result<()> {
        let [high, low] = halves(time);
        self.begin(STATISTICS, &[interface, high, low]);
        let stamp = [high.to_le_bytes(), low.to_le_bytes()];
        self.end(&[(event, stamp.as_flattened()), (SYSTEM_DROPS, &drops.to_le_bytes())])
    }

    fn begin(&mut self, kind: u32, fields: &[u32]) {
        self.block.clear();
        for word in [kind, 0].iter().chain(fields) {
            self.block.extend(word.to_le_bytes());
        }
    }

    fn padded(&mut self, bytes: &[u8]) {
        self.block.extend_from_slice(bytes);
        self.block.resize(self.block.len().next_multiple_of(4), 0);
    }

    fn end(&mut self, options: &[(u16, &[u8])]) -> io::Result<()> {
        for (code, value) in options {
            let len = u16::try_from(value.len()).unwrap_or(u16::MAX);
            self.block.extend(code.to_le_bytes());
            self.block.extend(len.to_le_bytes());
            self.padded(&value[..len.into()]);
        }
        if !options.is_empty() {
            self.block.extend([0; 4]);
        }
        let len = (self.block.len() as u32 + 4).to_le_bytes();
        self.block[4..8].copy_from_slice(&len);
        self.block.extend(len);
        self.written += self.block.len() as u64;
        self.output.write_all(&self.block)
    }
}

fn halves(time: i64) -> [u32; 2] {
    [(time >> 32) as u32, time as u32]
}
