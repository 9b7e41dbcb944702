//! Readers of a tap that are alive, and still too late.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use dropsleuth_core::report::Cause;
use dropsleuth_linux::rig;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit, setpriority_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Flows;
use super::tap::open_bridged_tap;
use crate::flow::{Flow, SERVICE};
use crate::site::Site;
use crate::{Expected, Port, Unsupported, program, traffic, wait_until};

const PAYLOAD: usize = 22;
const FRAME: u64 = 14 + 20 + 8 + PAYLOAD as u64;
/// Long enough for several readings of the scheduler's statistics.
const OVERLOAD: Duration = Duration::from_millis(1200);
const COMPETITOR: &str = "sha256sum";

pub fn starved(site: &mut Site) -> Flows {
    let (client, tap, file) = open_bridged_tap(site, 100)?;
    let cpu = one_cpu()?;
    let reader = Reader::start(file, &cpu, 10)?;
    let expected = reader.expected(&tap).saying("starved of CPU by").saying(COMPETITOR);
    let mut kept = None;
    let send = move || {
        let mut command = program::command(COMPETITOR)?;
        let competitor = kept.insert(Worker::start(command.arg("/dev/zero"), &cpu, -15)?);
        // It ends by itself if the lab is killed.
        let seconds = Rlimit { current: Some(30), maximum: Some(30) };
        prlimit(Some(competitor.pid()), Resource::Cpu, seconds)?;
        let sent = overload(&client, &tap);
        // Stopped, it is still there to be named, and leaves the CPU alone during `--hold`.
        kill_process(competitor.pid(), Signal::STOP)?;
        sent
    };
    Ok(vec![reader.flow(expected, send)])
}

pub fn throttled(site: &mut Site) -> Flows {
    let (client, tap, file) = open_bridged_tap(site, 100)?;
    let reader = Reader::start(file, &sched_getaffinity(None)?, 0)?;
    site.keep(Cgroup::limiting(&reader.worker)?);
    let expected = reader.expected(&tap).saying("throttled by its cgroup");
    Ok(vec![reader.flow(expected, move || overload(&client, &tap))])
}

/// The kernel cuts one send into 60 packets, and queues them all before its CPU runs the reader.
pub fn burst(site: &mut Site) -> Flows {
    const BURST: u64 = 60;
    const BURSTS: u64 = 4;
    let (client, tap, file) = open_bridged_tap(site, 16)?;
    let cpu = one_cpu()?;
    let reader = Reader::start(file, &cpu, -20)?;
    let expected = reader.expected(&tap).saying("a burst of");
    let (socket, pid) = (traffic::udp_sender(&client.netns, tap.at(SERVICE))?, reader.worker.pid());
    rig::set_udp_segment(&socket, PAYLOAD as u16)?;
    let send = move || {
        sched_setaffinity(None, &cpu)?;
        for _ in 0..BURSTS {
            traffic::send_udp_with(
                &client.netns,
                &socket,
                tap.at(SERVICE),
                1,
                BURST as usize * PAYLOAD,
            )?;
            wait_until_idle(pid)?;
            std::thread::sleep(Duration::from_millis(30));
        }
        Ok(BURSTS * BURST)
    };
    Ok(vec![reader.flow(expected, send)])
}

fn overload(client: &Port, tap: &Port) -> Result<u64> {
    const ROUND: u64 = 256;
    let socket = traffic::udp_sender(&client.netns, tap.at(SERVICE))?;
    let (mut sent, start) = (0, Instant::now());
    while start.elapsed() < OVERLOAD || sent < 8 * ROUND {
        traffic::send_udp_with(&client.netns, &socket, tap.at(SERVICE), ROUND, PAYLOAD)?;
        sent += ROUND;
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(sent)
}

/// A different one for each lab where there are several, so that labs keep out of each other's way.
fn one_cpu() -> Result<CpuSet> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let mut only = CpuSet::new();
    only.set(cpus[std::process::id() as usize % cpus.len()]);
    Ok(only)
}

fn wait_until_idle(pid: Pid) -> Result<()> {
    wait_until("the reader has emptied the ring", || {
        Ok(fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()))?.contains(") S "))
    })
}

struct Worker(Child);

impl Worker {
    fn start(command: &mut Command, cpus: &CpuSet, nice: i32) -> Result<Self> {
        let worker = Self(command.stderr(Stdio::null()).spawn()?);
        sched_setaffinity(Some(worker.pid()), cpus)?;
        if setpriority_process(Some(worker.pid()), nice).is_err() {
            bail!(Unsupported("it may not raise a process's priority".into()));
        }
        Ok(worker)
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A `cat` from the tap into memory, whose size tells how many frames it read. It ends when the
/// tap's namespace is removed.
struct Reader {
    worker: Worker,
    output: File,
}

impl Reader {
    fn start(tap: File, cpus: &CpuSet, nice: i32) -> Result<Self> {
        let output = File::from(memfd_create("frames", MemfdFlags::CLOEXEC)?);
        let mut command = program::command("cat")?;
        let worker = Worker::start(command.stdin(tap).stdout(output.try_clone()?), cpus, nice)?;
        wait_until_idle(worker.pid())?;
        Ok(Self { worker, output })
    }

    fn expected(&self, tap: &Port) -> Expected {
        let mut expected = Expected::at_device(Cause::TAP_QUEUE_FULL, tap);
        expected.place.pid = Some(self.worker.0.id());
        expected
    }

    fn flow(self, expected: Expected, send: impl FnMut() -> Result<u64> + Send + 'static) -> Flow {
        let mut counted = 0;
        let receive = move || {
            let Self { worker, output } = &self;
            wait_until_idle(worker.pid())?;
            let frames = output.metadata()?.len() / FRAME;
            Ok(frames - std::mem::replace(&mut counted, frames))
        };
        Flow::new(expected, Box::new(send), Box::new(receive))
    }
}

/// Allows its member one millisecond of CPU time in each fifty.
struct Cgroup(PathBuf);

impl Cgroup {
    const ROOT: &str = "/sys/fs/cgroup";

    fn limiting(member: &Worker) -> Result<Self> {
        let controls = format!("{}/cgroup.subtree_control", Self::ROOT);
        if File::options().write(true).open(&controls).is_err()
            || fs::write(controls, "+cpu").is_err()
        {
            bail!(Unsupported("it needs the CPU controller of cgroup version 2".into()));
        }
        let cgroup = Self(format!("{}/dslab-{}", Self::ROOT, member.0.id()).into());
        fs::create_dir(&cgroup.0)
            .and_then(|()| fs::write(cgroup.0.join("cpu.max"), "1000 50000"))
            .and_then(|()| fs::write(cgroup.0.join("cgroup.procs"), member.0.id().to_string()))
            .context("cannot make a cgroup")?;
        Ok(cgroup)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
