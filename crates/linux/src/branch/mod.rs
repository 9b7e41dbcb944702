//! Tells which of a function's jumps to a shared drop label packets take.

mod code;
mod flow;
mod probes;
mod source;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use dropsleuth_core::report::Unchecked;
use dropsleuth_core::text::count;
use serde::Serialize;
use serde_with::skip_serializing_none;

use self::code::{Kallsyms, Symbol};
use self::flow::{Fork, Graph};
use self::probes::Probes;
use self::source::DebugInfo;
use crate::trace::{TraceError, is_privileged};

/// Each probe costs every packet that passes it, and takes a moment to remove.
const MOST_PROBES: usize = 256;

#[derive(Debug, Clone)]
pub struct BranchOptions {
    /// `NAME` or `MODULE:NAME`.
    pub function: String,
    /// Also the jumps that decide no drop.
    pub every_jump: bool,
    /// The `vmlinux` or module file that holds the function's debug information.
    pub debug_info: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    Taken,
    NotTaken,
}

/// The field names are keys of `trace`'s JSON.
#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Branches {
    pub function: String,
    pub module: Option<String>,
    /// Most drops first, then in the order of the code.
    pub jumps: Vec<Jump>,
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct Jump {
    /// `function+0x1f`.
    pub at: String,
    pub taken: u64,
    pub not_taken: u64,
    /// Which way leads to a drop, for a jump that decides one.
    pub drops_when: Option<Side>,
    pub drops: Option<u64>,
    /// The jump, after the instructions that lead up to it.
    pub code: Vec<String>,
    /// The functions that every way to this jump calls first.
    pub calls_before: Vec<String>,
    /// `file:line (function)`, then the lines at which that was inlined.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub source: Vec<String>,
    #[serde(skip)]
    address: u64,
    #[serde(skip)]
    part: Symbol,
}

/// Counts from `begin` until `stop`, on the whole host.
pub struct BranchCounter {
    probes: Probes,
    branches: Branches,
    debug_info: Option<PathBuf>,
}

impl BranchCounter {
    /// Fails for a function that does not exist. What the kernel lacks goes into `unchecked`.
    pub fn attach(options: &BranchOptions, unchecked: &mut Vec<Unchecked>) -> Result<Option<Self>> {
        if let Some(file) = &options.debug_info {
            ensure!(file.is_file(), "there is no file {}", file.display());
        }
        crate::trace::quieten_libbpf();
        let attached = match prerequisites() {
            Ok((kprobe_type, symbols)) => {
                let function = symbols.find(options.function.trim())?;
                Self::probe(kprobe_type, &symbols, function, options, unchecked)
            }
            Err(needs) => Err(needs),
        };
        let what = format!("the branches of {}", options.function);
        Ok(attached.map_err(|needs| unchecked.push(Unchecked::new(what, needs.to_string()))).ok())
    }

    /// The error completes "needs ...".
    fn probe(
        kprobe_type: u32,
        symbols: &Kallsyms,
        function: &Symbol,
        options: &BranchOptions,
        unchecked: &mut Vec<Unchecked>,
    ) -> Result<Self> {
        ensure!(function.address != 0, "kernel addresses: CAP_SYSLOG, and kptr_restrict below 2");
        let read = |part: &Symbol| Ok((part.address, code::read_memory(symbols.extent(part))?));
        let parts: std::io::Result<Vec<_>> = symbols.parts(function).map(read).collect();
        let parts =
            parts.map_err(|error| anyhow!("the running code from /proc/kcore ({error})"))?;
        let graph = Graph::new(&parts, symbols);
        ensure!(!graph.has_breakpoint(), "a function that no other tracer has probes in");

        let mut forks = graph.forks();
        // A function that leaves the dropping to its caller has no jump that is known to decide.
        if !options.every_jump && forks.iter().any(|fork| fork.drops_when.is_some()) {
            forks.retain(|fork| fork.drops_when.is_some());
        }
        let jumps = forks.len();
        ensure!(jumps <= MOST_PROBES, "a function with at most {MOST_PROBES} jumps, not {jumps}");
        let (probes, refused) = Probes::attach(kprobe_type, &forks)
            .map_err(|error| anyhow!("kprobe programs, which this kernel refused ({error:#})"))?;
        if let Some((address, error)) = refused.first() {
            let needs =
                format!("kprobes, which were refused at {} ({error})", graph.label(*address));
            ensure!(refused.len() < jumps, needs);
            let what = format!("{} of {}", count(refused.len() as u64, "jump"), function.name);
            unchecked.push(Unchecked::new(what, needs));
            forks.retain(|fork| refused.iter().all(|(address, _)| *address != fork.address));
        }

        let addresses: Vec<_> = forks.iter().map(|fork| fork.address).collect();
        let jump = |(fork, calls_before): (&Fork, _)| Jump {
            at: graph.label(fork.address),
            taken: 0,
            not_taken: 0,
            drops_when: fork.drops_when,
            drops: None,
            code: graph.listing(fork.address),
            calls_before,
            source: Vec::new(),
            address: fork.address,
            part: symbols.at(fork.address).unwrap_or(function).clone(),
        };
        let jumps = forks.iter().zip(graph.calls_before(&addresses)).map(jump).collect();
        let Symbol { name, module, .. } = function.clone();
        let branches = Branches { function: name, module, jumps };
        Ok(Self { probes, branches, debug_info: options.debug_info.clone() })
    }

    /// Forgets the counts so far.
    pub fn begin(&mut self) {
        for jump in &mut self.branches.jumps {
            (jump.taken, jump.not_taken) = self.probes.counts(jump.address);
        }
    }

    /// Takes the counts as they are now.
    pub fn stop(&mut self) {
        for jump in &mut self.branches.jumps {
            let (taken, not_taken) = self.probes.counts(jump.address);
            (jump.taken, jump.not_taken) = (taken - jump.taken, not_taken - jump.not_taken);
            jump.drops = jump.drops_when.map(|side| match side {
                Side::Taken => jump.taken,
                Side::NotTaken => jump.not_taken,
            });
        }
    }

    /// Removes the probes, and adds source lines to the counts that [`Self::stop`] took.
    pub fn finish(self, unchecked: &mut Vec<Unchecked>) -> Branches {
        let Self { probes, mut branches, debug_info } = self;
        drop(probes);
        let found = DebugInfo::find(branches.module.as_deref(), debug_info.as_deref());
        if let Err(needs) = found.and_then(|info| add_source_lines(&mut branches.jumps, &info)) {
            let what = format!("source lines of {}", branches.function);
            unchecked.push(Unchecked::new(what, needs.to_string()));
        }
        branches.jumps.sort_by_key(|jump| Reverse(jump.drops));
        branches
    }
}

/// The error completes "needs ...".
fn prerequisites() -> Result<(u32, Kallsyms)> {
    ensure!(cfg!(target_arch = "x86_64"), "x86-64, the only code that dropsleuth can disassemble");
    let kprobe_type = probes::kprobe_type();
    let kprobe_type =
        kprobe_type.ok_or_else(|| anyhow!("kprobes, which this kernel does not have"))?;
    ensure!(is_privileged(), TraceError::Unprivileged);
    Ok((kprobe_type, Kallsyms::read().map_err(|error| anyhow!("/proc/kallsyms ({error})"))?))
}

fn add_source_lines(jumps: &mut [Jump], info: &DebugInfo) -> Result<()> {
    for jumps in jumps.chunk_by_mut(|one, other| one.part == other.part) {
        let offsets: Vec<_> = jumps.iter().map(|jump| jump.address - jump.part.address).collect();
        let lines = info.lines(&jumps[0].part, &offsets)?;
        jumps.iter_mut().zip(lines).for_each(|(jump, lines)| jump.source = lines);
    }
    Ok(())
}
