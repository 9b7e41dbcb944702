//! The CPUs that threads may run on.

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_core::plan::{Knob, ProcessId, Value};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Gone;
use crate::collect::files;

/// A thread that starts meanwhile inherits the old CPUs, so one pass may not do.
const MOST_PASSES: usize = 8;

pub struct Stat {
    pub name: String,
    pub state: char,
    started: u64,
}

impl Stat {
    pub fn of(pid: u32) -> Option<Self> {
        let text = files::read(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = rest.split_ascii_whitespace();
        let state = fields.next()?.chars().next()?;
        Some(Self { name: name.to_owned(), state, started: fields.nth(18)?.parse().ok()? })
    }
}

fn ended(what: &str, id: u32) -> anyhow::Error {
    Gone(format!("{what} {id} has ended")).into()
}

fn threads(process: ProcessId) -> Result<Vec<u32>> {
    let is_same = Stat::of(process.pid).is_some_and(|stat| stat.started == process.started);
    match files::numbered_entries(format!("/proc/{}/task", process.pid)) {
        Ok(tids) if is_same => Ok(tids.collect()),
        _ => Err(ended("process", process.pid)),
    }
}

fn check_belongs(process: ProcessId, tid: u32) -> Result<()> {
    // Before Linux 6.4 a vhost worker is a kernel thread, named after its owner.
    let is_worker = || Stat::of(tid).is_some_and(|s| s.name == format!("vhost-{}", process.pid));
    if threads(process)?.contains(&tid) || is_worker() { Ok(()) } else { Err(ended("thread", tid)) }
}

fn id(tid: u32) -> Result<Option<Pid>> {
    Ok(Some(Pid::from_raw(tid as i32).context("no thread has that id")?))
}

fn affinity(tid: u32) -> Result<Value> {
    let allowed = sched_getaffinity(id(tid)?).map_err(|error| match error {
        Errno::SRCH => ended("thread", tid),
        other => other.into(),
    })?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    Ok(Value::Cpus(cpus.map(|cpu| cpu as u32).collect()))
}

fn set_affinity(tid: u32, to: &Value) -> Result<()> {
    let mut allowed = CpuSet::new();
    for &cpu in &to.cpus().context("it takes a list of CPUs")?.0 {
        ensure!((cpu as usize) < CpuSet::MAX_CPU, "CPU {cpu} is beyond what dropsleuth can pin to");
        allowed.set(cpu as usize);
    }
    match sched_setaffinity(id(tid)?, &allowed) {
        Err(Errno::SRCH) => Err(ended("thread", tid)),
        Err(Errno::INVAL) => bail!("those CPUs are offline, or outside the process's cpuset"),
        other => Ok(other?),
    }
}

pub fn of_thread(process: ProcessId, tid: u32) -> Result<Value> {
    check_belongs(process, tid)?;
    affinity(tid)
}

pub fn move_thread(process: ProcessId, tid: u32, to: &Value) -> Result<()> {
    check_belongs(process, tid)?;
    set_affinity(tid, to)
}

fn having(process: ProcessId, cpus: &Value) -> Result<Vec<u32>> {
    let mut tids = threads(process)?;
    tids.retain(|&tid| affinity(tid).is_ok_and(|found| found == *cpus));
    Ok(tids)
}

pub fn with_affinity(process: ProcessId, cpus: &Value) -> Result<Vec<Knob>> {
    let tids = having(process, cpus)?.into_iter();
    Ok(tids.map(|tid| Knob::ThreadAffinity { process, tid }).collect())
}

pub fn of_process(process: ProcessId, like: Option<&Value>) -> Result<Value> {
    match like {
        Some(like) if !having(process, like)?.is_empty() => Ok(like.clone()),
        _ => of_thread(process, process.pid),
    }
}

pub fn move_process(process: ProcessId, from: &Value, to: &Value) -> Result<()> {
    for _ in 0..MOST_PASSES {
        for tid in having(process, from)? {
            set_affinity(tid, to).or_else(|error| error.downcast::<Gone>().map(drop))?;
        }
    }
    Ok(())
}
