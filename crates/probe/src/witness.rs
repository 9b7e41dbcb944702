//! What a host saw while a probe ran.

use std::collections::HashMap;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use dropsleuth_core::model::{
    DropSite, Flow, IP_PROTOCOL_ICMP, IP_PROTOCOL_ICMPV6, IP_PROTOCOL_TCP, IP_PROTOCOL_UDP,
    Recording,
};
use dropsleuth_core::report::{Cause, Finding};
use dropsleuth_core::tables::tunnel_ports;
use dropsleuth_core::view::View;
use dropsleuth_linux::watch::{Watch, WatchOptions};
use serde::{Deserialize, Serialize};

use crate::wire::{Testimony, Transport};

/// How to recognise the probe's packets.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Traffic {
    pub transport: Transport,
    pub port: u16,
}

/// Watches the calling thread's namespace, and any others that the options name.
pub struct Witness {
    thread: JoinHandle<Option<Testimony>>,
    finish: Sender<()>,
}

impl Witness {
    /// Returns once every drop from now on will be counted.
    pub fn start(options: &WatchOptions, traffic: Traffic) -> Result<Self> {
        let mut options = options.clone();
        let thread = std::fs::read_link("/proc/thread-self").context("cannot read /proc")?;
        options.netns.push(format!("/proc/{}/ns/net", thread.display()));
        let ((finish, finished), (ready, started)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new().spawn(move || {
            let watch = Watch::start(&options).map_err(|error| ready.send(Err(error))).ok()?;
            let mut watch = watch.unhurried();
            ready.send(Ok(())).ok()?;
            loop {
                match finished.try_recv() {
                    Ok(()) => return Some(Testimony::of(watch.finish(), traffic)),
                    Err(TryRecvError::Empty) => watch.poll(Duration::from_millis(50)),
                    Err(TryRecvError::Disconnected) => return None,
                }
            }
        })?;
        started.recv().context("the watch did not start")??;
        Ok(Self { thread, finish })
    }

    pub fn finish(self) -> Result<Testimony> {
        let _ = self.finish.send(());
        self.thread.join().ok().flatten().ok_or_else(|| anyhow!("the watch broke off"))
    }
}

impl Testimony {
    pub fn of(mut recording: Recording, traffic: Traffic) -> Self {
        let mut report = dropsleuth_core::diagnose(&recording);
        // The probe counts its retransmissions itself, and better than a host's totals can.
        report.findings.retain(|finding| finding.cause != Cause::PATH_LOSS);
        let namespaces = (View::new(&recording).namespaces.iter())
            .filter_map(|namespace| Some((namespace.label.clone()?, namespace.seen?.id)))
            .collect();
        traffic.forget_other_flows(&mut recording);
        let mut ours = dropsleuth_core::diagnose(&recording).findings;
        ours.retain(|finding| traffic.can_suffer(finding.cause));
        let related =
            report.findings.iter().map(|finding| take_match(&mut ours, finding)).collect();
        Self { boot_id: recording.host.boot_id, namespaces, report, related }
    }
}

fn take_match(candidates: &mut Vec<Finding>, finding: &Finding) -> u64 {
    let position = candidates
        .iter()
        .position(|ours| ours.cause == finding.cause && ours.place == finding.place);
    position
        .and_then(|index| candidates.swap_remove(index).packets.min(finding.packets))
        .unwrap_or(0)
}

impl Traffic {
    /// Removes the traced drops of every site whose examples were all of other traffic.
    fn forget_other_flows(self, recording: &mut Recording) {
        let mut may_be_ours: HashMap<DropSite, bool> = HashMap::new();
        for tally in recording.snapshots.iter().flat_map(|snapshot| &snapshot.drops) {
            for flow in tally.examples.iter().filter_map(|example| example.flow) {
                *may_be_ours.entry(tally.site.clone()).or_default() |= self.may_carry(flow);
            }
        }
        for snapshot in &mut recording.snapshots {
            snapshot.drops.retain(|tally| may_be_ours.get(&tally.site) != Some(&false));
        }
    }

    fn may_carry(self, flow: Flow) -> bool {
        let own = if self.transport == Transport::Tcp { IP_PROTOCOL_TCP } else { IP_PROTOCOL_UDP };
        let is_tunnel =
            |port| tunnel_ports::in_clear().chain(tunnel_ports::ENCRYPTED).any(|it| it == port);
        match (flow.ip_protocol, flow.ports) {
            (IP_PROTOCOL_ICMP | IP_PROTOCOL_ICMPV6, _) => false,
            (IP_PROTOCOL_UDP, Some((_, to))) if is_tunnel(to) => true,
            (protocol, Some((from, to))) => protocol == own && [from, to].contains(&self.port),
            (_, None) => true,
        }
    }

    fn can_suffer(self, cause: Cause) -> bool {
        match cause {
            Cause::UDP_RCVBUF_OVERFLOW => self.transport == Transport::Udp,
            Cause::TCP_RCVBUF_OVERFLOW
            | Cause::TCP_MEMORY_PRESSURE
            | Cause::LISTEN_QUEUE_OVERFLOW => self.transport == Transport::Tcp,
            Cause::UDP_NO_LISTENER => false,
            _ => true,
        }
    }
}
