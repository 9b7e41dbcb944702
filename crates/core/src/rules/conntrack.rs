//! What the rules about conntrack share. All its losses move `drop`, and look like firewall drops.

use super::prelude::*;

const TIME_WAIT: &str = "net.netfilter.nf_conntrack_tcp_timeout_time_wait";
const SHORT_TIME_WAIT_S: u64 = 30;
const DROPS: Signature = Signature {
    shared_sites: &[
        Site::reason("NETFILTER_DROP").at("nf_hook_slow*"),
        Site::function("nf_hook_slow*"),
    ],
    counters: &[Conntrack("drop")],
    ..Signature::NONE
};

pub fn claim_drops<'a>(ledger: &mut Ledger<'a>, spot: Spot, most: u64) -> Option<Loss<'a>> {
    ledger.claim_where(spot, &DROPS, most, |_| true).map(Loss::on_its_device)
}

/// Only an `insert_failed` that raised `drop` as well lost a packet.
pub fn claim_failed_inserts<'a>(
    view: &View<'a>,
    ledger: &mut Ledger<'a>,
    spot: Spot,
) -> Option<Loss<'a>> {
    let failed = Conntrack("insert_failed");
    let mut loss = claim_drops(ledger, spot, ledger.balance(spot, failed))?;
    ledger.debit(spot, failed, loss.packets);
    loss.counters
        .extend(failed.change(view, spot).map(|change| (failed.label(view, spot), change)));
    Some(loss)
}

pub fn shorten_time_wait(view: &View, spot: Spot, finding: &mut Finding) {
    let now = view.sysctl_number(spot, TIME_WAIT).unwrap_or(120);
    if now > SHORT_TIME_WAIT_S {
        finding.remedy(
            format!("If closed TCP connections hold the entries, keep them for {SHORT_TIME_WAIT_S} s instead of {now}."),
            view.command(spot, format!("sysctl -w {TIME_WAIT}={SHORT_TIME_WAIT_S}")),
        );
    }
}
