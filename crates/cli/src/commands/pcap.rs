//! `dropsleuth pcap`: finds loss in one capture, or between several.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use dropsleuth_core::report::Unchecked;
use dropsleuth_packets::decode::Decoder;
use dropsleuth_packets::{MOST_CAPTURES, Options, Source, analyse};
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{OutputArgs, Status, warn};

/// Smaller files are read before a progress bar could be.
const LONG: u64 = 64 << 20;

/// Find where packets vanish, from one capture or several of one path
///
/// With several captures, follows each packet from point to point through tunnels, NAT and
/// offloads, and names the hop that lost it. With one, tells from TCP's behaviour on which side
/// of the capture point the loss is. Reads pcap and pcapng, also compressed with gzip or zstd.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dropsleuth pcap hypervisor.pcap node.pcap far.pcap --html path.html
  tcpdump -i eth0 -s 256 -c 100000 -w - | dropsleuth pcap -")]
pub struct Args {
    /// The captures, in path order; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    tunnels: TunnelArgs,

    #[command(flatten)]
    output: OutputArgs,
}

#[derive(clap::Args)]
pub struct TunnelArgs {
    /// Decode VXLAN on this UDP port too, besides 4789, 4790 and 8472 (repeatable)
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    vxlan_port: Vec<u16>,

    /// Decode Geneve on this UDP port too, besides 6081 (repeatable)
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    geneve_port: Vec<u16>,
}

impl TunnelArgs {
    pub fn decoder(&self) -> Decoder {
        Decoder { vxlan_ports: self.vxlan_port.clone(), geneve_ports: self.geneve_port.clone() }
    }
}

pub fn run(args: Args) -> Result<Status> {
    args.output.check()?;
    let from_stdin = args.files.iter().filter(|path| is_stdin(path)).count();
    ensure!(from_stdin <= 1, "standard input can be given only once");
    ensure!(args.files.len() <= MOST_CAPTURES, "give at most {MOST_CAPTURES} captures");
    let options = Options { decoder: args.tunnels.decoder(), ..Options::default() };
    compare(&args.files, options, Vec::new(), &args.output, |_, _| {})
}

/// Analyses the files and prints the report. `describe` adds what is known of each point.
pub fn compare(
    paths: &[PathBuf],
    mut options: Options,
    unchecked: Vec<Unchecked>,
    output: &OutputArgs,
    describe: impl Fn(usize, &mut Source),
) -> Result<Status> {
    options.sketch = output.html.is_some();
    let rereads = paths.len() > 1 || options.sketch;
    let mut files = Vec::new();
    for path in paths {
        files.push(open(path, rereads).with_context(|| format!("cannot read {}", path.display()))?);
    }
    let bar = progress_bar(files.iter().filter_map(|(_, len)| *len).sum());
    let mut sources = Vec::new();
    for (index, ((file, len), name)) in files.into_iter().zip(point_names(paths)).enumerate() {
        let (file, bar) = (Rc::new(file), bar.clone());
        let open = move || {
            bar.reset();
            let offset = len.map(|_| 0);
            Ok(Box::new(Pass { file: file.clone(), offset, bar: bar.clone() }) as Box<dyn Read>)
        };
        let file = paths[index].display().to_string();
        sources.push(Source { file, name, netns: None, device: None, open: Box::new(open) });
        describe(index, &mut sources[index]);
    }
    let analysis = analyse(&sources, &options);
    bar.finish_and_clear();
    let mut analysis = analysis?;
    let mut report = std::mem::take(&mut analysis.report);
    report.unchecked.splice(..0, unchecked);
    for warning in &analysis.warnings {
        warn(warning);
        // A report that is saved or passed on must carry its doubts with it.
        if output.json || output.html.is_some() {
            report.notes.push(format!("Warning: {warning}."));
        }
    }
    output.emit(report, &[&analysis])
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// The file and, unless it is a stream, its length. A stream to be read twice is saved first.
fn open(path: &Path, rereads: bool) -> Result<(File, Option<u64>)> {
    let mut file = if is_stdin(path) {
        ensure!(!io::stdin().is_terminal(), "standard input is a terminal; pipe a capture into it");
        File::from(io::stdin().as_fd().try_clone_to_owned()?)
    } else {
        File::open(path)?
    };
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory; name the captures in it, in path order");
    if metadata.is_file() {
        return Ok((file, Some(metadata.len())));
    }
    if !rereads {
        return Ok((file, None));
    }
    let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
    // An endless stream that is no capture must not fill the disk.
    io::copy(&mut file.by_ref().take(1 << 20), &mut copy)?;
    copy.rewind()?;
    dropsleuth_packets::file::Reader::new(&copy)?;
    let head = copy.seek(io::SeekFrom::End(0))?;
    let rest = io::copy(&mut file, &mut copy).context("cannot save it to a temporary file")?;
    Ok((copy, Some(head + rest)))
}

/// One reading of a file from its start.
struct Pass {
    file: Rc<File>,
    /// `None` for a stream.
    offset: Option<u64>,
    bar: ProgressBar,
}

impl Read for Pass {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(offset) = &mut self.offset else { return self.file.as_ref().read(buffer) };
        let read = self.file.read_at(buffer, *offset)?;
        *offset += read as u64;
        self.bar.inc(read as u64);
        Ok(read)
    }
}

fn progress_bar(bytes: u64) -> ProgressBar {
    if bytes < LONG {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("Reading {bar:28.cyan/dim} {bytes} of {total_bytes}");
    ProgressBar::new(bytes).with_style(style.expect("the template is valid").progress_chars("━╸─"))
}

/// Each file's name without its directory and endings, unless that makes two alike.
fn point_names(paths: &[PathBuf]) -> Vec<String> {
    let short = |path: &PathBuf| {
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        let endings = [".gz", ".zst", ".pcapng", ".pcap", ".cap"];
        let stem = endings.iter().fold(&*name, |name, it| name.strip_suffix(it).unwrap_or(name));
        if is_stdin(path) { "standard input" } else { stem }.to_owned()
    };
    let names: Vec<String> = paths.iter().map(short).collect();
    let distinct =
        names.iter().enumerate().all(|(at, it)| !it.is_empty() && !names[..at].contains(it));
    if distinct { names } else { paths.iter().map(|path| path.display().to_string()).collect() }
}
