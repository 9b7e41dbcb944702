//! `dropsleuth capture`: records several points of a path at once, and compares them.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use dropsleuth_core::report::Unchecked;
use dropsleuth_linux::capture::{self, Captured, Tap};
use dropsleuth_packets::decode::Decoder;
use dropsleuth_packets::file::{LinkType, Writer};
use dropsleuth_packets::{Filter, MOST_CAPTURES, Options};

use super::pcap::{self, TunnelArgs};
use crate::device_arg::DeviceArg;
use crate::files::{self, Kind, cannot_write};
use crate::output::{OutputArgs, Status, warn};
use crate::window::{Window, WindowArgs};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// Lets the packets that are still on their way arrive.
const LINGER: Duration = Duration::from_millis(150);
/// Enough for the headers of two tunnels over IPv6.
const HEADERS: u32 = 384;
const WHOLE: u32 = 262_144;

/// Record several points of a path at once, and find the hop where packets vanish
///
/// Writes one pcapng file for each point and then compares them as `dropsleuth pcap` does.
/// Only headers are kept unless you ask for more. Needs root.
#[derive(clap::Args)]
#[command(mut_arg("redact", |redact| redact.hide(true)))]
#[command(after_help = "Examples:
  dropsleuth capture --at tap0 --at eth0 --out caps --duration 30s
  dropsleuth capture --at hv:eth0 --at node:in0 --at far:eth0 --out caps \\
      --filter 'tcp port 5201' -- ip netns exec hv iperf3 -c 192.168.2.2")]
pub struct Args {
    /// A device to record; give them in path order (repeatable)
    #[arg(long, required = true, num_args = 1.., value_name = "[NETNS:]DEVICE")]
    at: Vec<DeviceArg>,

    /// The directory for the captures; files already in it are left alone
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Keep only packets that match inside any tunnels: tcp, udp, icmp, port N, host ADDRESS,
    /// net PREFIX, with and, or, not
    #[arg(long, value_name = "EXPRESSION")]
    filter: Option<Filter>,

    /// Stop recording when a file reaches this size, such as 50M or 2G
    #[arg(long, value_name = "SIZE", default_value = "500M", value_parser = parse_size)]
    max_size: u64,

    /// Keep whole packets, with the data that they carry
    #[arg(long)]
    payload: bool,

    #[command(flatten)]
    tunnels: TunnelArgs,

    #[command(flatten)]
    window: WindowArgs,

    #[command(flatten)]
    output: OutputArgs,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse().ok().map(|ByteSize(bytes)| bytes);
    size.filter(|&bytes| bytes >= bytesize::KB)
        .ok_or("write a size of at least 1K, such as 50M or 2G")
}

/// One point's file.
struct Recorder<'a> {
    args: &'a Args,
    decoder: Decoder,
    path: &'a Path,
    link: LinkType,
    writer: Writer<BufWriter<File>>,
    /// The time of the first packet that did not fit.
    full_at: Option<i64>,
}

impl<'a> Recorder<'a> {
    fn create(
        args: &'a Args,
        path: &'a Path,
        device: &str,
        tap: &Tap,
        started: i64,
    ) -> Result<Self> {
        let file = files::create(path, Kind::Capture)?;
        let mut writer = Writer::new(BufWriter::with_capacity(256 << 10, file))?;
        let link = if tap.ethernet { LinkType::ETHERNET } else { LinkType::RAW };
        writer.interface(device, link, args.snap_len())?;
        writer.started(0, started)?;
        Ok(Self { args, decoder: args.tunnels.decoder(), path, link, writer, full_at: None })
    }

    fn record(&mut self, captured: Captured) -> Result<()> {
        /// A packet's block, and the statistics that end the file.
        const OVERHEAD: u64 = 36 + 52;
        let Captured { time, wire_len, data, .. } = captured;
        let packet = self.decoder.decode(self.link, data, wire_len).ok();
        let wanted = |filter: &Filter| {
            // Later fragments have no ports to match, and their datagram is incomplete without them.
            packet.as_ref().is_some_and(|it| {
                filter.matches(&it.flow) || it.fragment.is_some_and(|it| it.offset > 0)
            })
        };
        if self.full_at.is_some() || !self.args.filter.as_ref().is_none_or(wanted) {
            return Ok(());
        }
        let headers = match packet {
            Some(packet) => packet.payload_at as usize,
            None => self.decoder.headers_len(self.link, data, wire_len),
        };
        let data = if self.args.payload { data } else { &data[..headers.min(data.len())] };
        if self.writer.bytes_written() + data.len() as u64 + OVERHEAD > self.args.max_size {
            self.full_at = Some(time);
            return Ok(());
        }
        self.writer.packet(0, time, wire_len, data, None).with_context(|| cannot_write(self.path))
    }
}

impl Args {
    fn snap_len(&self) -> u32 {
        if self.payload { WHOLE } else { HEADERS }
    }

    /// Names that sort in path order, and that no earlier run has taken.
    fn paths(&self) -> Vec<PathBuf> {
        let width = self.at.len().to_string().len();
        let of_run = |run: u32| -> Vec<PathBuf> {
            let prefix = if run == 1 { String::new() } else { format!("run{run}-") };
            let path = |(at, place): (&DeviceArg, usize)| {
                let name = at
                    .to_string()
                    .replace(|c: char| !c.is_alphanumeric() && c != '.' && c != '_', "-");
                self.out.join(format!("{prefix}{place:0width$}-{}.pcapng", name.trim_matches('-')))
            };
            self.at.iter().zip(1..).map(path).collect()
        };
        let unused =
            |paths: &Vec<PathBuf>| paths.iter().all(|path| path.symlink_metadata().is_err());
        (1..).map(of_run).find(unused).unwrap_or_default()
    }
}

pub fn run(args: Args) -> Result<Status> {
    ensure!(args.at.len() <= MOST_CAPTURES, "give at most {MOST_CAPTURES} devices");
    ensure!(
        !args.output.redact,
        "--redact cannot be used with capture, whose files hold addresses; capture without it, \
         then pass on the report of `dropsleuth pcap --redact`"
    );
    let mut taps = Vec::new();
    for at in &args.at {
        let tap = at.open_netns().and_then(|netns| Tap::open(&netns, &at.device, args.snap_len()));
        taps.push(tap.with_context(|| format!("cannot capture at {at}"))?);
    }
    files::make_folder(&args.out)?;
    args.output.check()?;
    let paths = args.paths();
    paths.iter().try_for_each(|path| files::check(Some(path), Kind::Capture))?;
    let unchecked = record(&args, taps, &paths)?;
    let options =
        Options { decoder: args.tunnels.decoder(), one_clock: true, ..Options::default() };
    pcap::compare(&paths, options, unchecked, &args.output, |index, source| {
        let at = &args.at[index];
        (source.name, source.netns, source.device) =
            (at.to_string(), at.netns.clone(), Some(at.device.clone()));
    })
}

/// Gives what the files lack.
fn record(args: &Args, mut taps: Vec<Tap>, paths: &[PathBuf]) -> Result<Vec<Unchecked>> {
    let started = now();
    let mut recorders = Vec::new();
    for ((tap, at), path) in taps.iter().zip(&args.at).zip(paths) {
        recorders.push(Recorder::create(args, path, &at.device, tap, started)?);
    }
    let mut step = |timeout| {
        capture::wait(&taps, timeout)?;
        for (tap, recorder) in taps.iter_mut().zip(&mut recorders) {
            tap.drain(|captured| recorder.record(captured))?;
        }
        // The user's command is left to finish even when there is no more room.
        Ok(!args.window.command.is_empty() || recorders.iter().all(|it| it.full_at.is_none()))
    };
    let window = Window {
        label: Some("Capturing"),
        default: Some(DEFAULT_DURATION),
        json: args.output.json,
    };
    args.window.run(window, &mut step)?;
    let ended = Instant::now();
    while let Some(left) = LINGER.checked_sub(ended.elapsed()) {
        step(left)?;
    }
    let stopped = now();
    taps.iter_mut().try_for_each(Tap::stop)?;
    let mut unchecked = Vec::new();
    for ((tap, mut recorder), at) in taps.into_iter().zip(recorders).zip(&args.at) {
        let dropped = tap.finish(|captured| recorder.record(captured))?;
        let Recorder { mut writer, path, full_at, .. } = recorder;
        if let Some(time) = full_at {
            warn(&format!("{} reached --max-size, so recording stopped there", path.display()));
            let seconds = (time - started) as f64 / 1e9;
            unchecked.push(Unchecked::new(
                format!("traffic at {at} after {seconds:.2} s, when the capture stopped early"),
                "a larger --max-size, or a --filter",
            ));
        }
        let stopped = full_at.map_or(stopped, |time| time - 1);
        writer
            .stopped(0, stopped, dropped)
            .and_then(|()| writer.finish())
            .with_context(|| cannot_write(path))?;
    }
    Ok(unchecked)
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as i64)
}
