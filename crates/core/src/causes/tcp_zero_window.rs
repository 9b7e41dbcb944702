//! A TCP receiver told its sender to wait.

use super::prelude::*;

rule! {
    TCP_ZERO_WINDOW = "tcp-zero-window",
    title: "receiver's window closed",
}

const DOC: &str = "\
A TCP receiver whose buffer is full announces a window of zero, and the sender waits until it \
opens again. The transfer stands still, and nothing is lost: the probes that the sender repeats \
meanwhile only look like retransmissions.

`dropsleuth pcap` finds it in a single capture, and says for how long the window was closed.

Find out why the receiving program does not read: it may be short of CPU, or wait for a disk, a \
lock or another service. A larger receive buffer only bridges short pauses.";

/// Counters do not say for how long a window was closed, so only captures give this cause.
fn check<'a>(_: &'a View<'a>, _: &mut Ledger<'a>) {}

#[cfg(test)]
fn cases() -> Cases {
    let counted = Scene::counters().protocol("TcpExtTCPToZeroWindowAdv", 500);
    Cases { fire: Vec::new(), near_miss: vec![counted] }
}
