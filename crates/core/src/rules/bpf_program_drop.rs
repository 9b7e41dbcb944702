//! An XDP, tc, cgroup or socket program told the kernel to drop.

use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::BpfProgramDrop,
    needs: &[Need::Tracing],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A program attached to a device (XDP, or a tc filter), to a cgroup or to a socket returned \
\"drop\". Network policies of Cilium, Calico and systemd work this way, and so do DDoS filters \
and tc's `police` action.

It shows as XDP, TC_INGRESS, TC_EGRESS, BPF_CGROUP_EGRESS or SOCKET_FILTER in the trace, in \
the driver's XDP counters, and in the drops of an `ingress` or `clsact` qdisc. tcpdump does \
not see what XDP drops.

The program's own policy decides: find the program, and ask its owner why.";

const XDP: Signature = Signature {
    sites: &[Site::reason("XDP"), Site::function("*_xdp*")],
    // A driver's XDP code is often inlined into its receive loop.
    shared_sites: &[Site::function("*_poll*"), Site::function("*_receive_buf")],
    counters: &[Counter::Xdp],
    hints: &[],
};
const TC: Signature = Signature {
    sites: &[Site::reason("TC_INGRESS"), Site::reason("TC_EGRESS")],
    shared_sites: &[
        Site::function("sch_handle_*"),
        Site::function("__netif_receive_skb_core"),
        Site::function("__dev_queue_xmit"),
    ],
    counters: &[Counter::Filters],
    hints: &[],
};
const SOCKET: Signature = Signature {
    sites: &[
        Site::reason("BPF_CGROUP_EGRESS").unicast(),
        Site::reason("SOCKET_FILTER").at("udp*").unicast(),
        Site::reason("SOCKET_FILTER").at("tcp*").unicast(),
    ],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for (spot, device) in view.devices() {
        let word = || view.device_word(spot);
        if let Some(xdp) = ledger.claim(spot, &XDP) {
            let program = device.facts.xdp_program;
            let name =
                program.map_or("An XDP program".to_owned(), |id| format!("XDP program {id}"));
            let look = program.map_or_else(
                || view.command(spot, format!("ip link show dev {}", word())),
                |id| format!("bpftool prog show id {id}"),
            );
            let finding = report(view, ledger, &xdp, &name, look);
            finding.path = view.lost_after(spot, "XDP");
            finding.note("tcpdump does not show these packets: XDP runs before capture.");
        }
        if let Some(loss) = ledger.claim(spot, &TC) {
            let is_egress = loss.has_site(|site| site.reason.as_deref() == Some("TC_EGRESS"));
            let hook = if is_egress { "egress" } else { "ingress" };
            let look = view.command(spot, format!("tc -s filter show dev {} {hook}", word()));
            report(view, ledger, &loss, "A tc filter", look).path = if is_egress {
                view.lost_leaving(spot, Some("tc filter"))
            } else {
                view.lost_after(spot, "tc filter")
            };
        }
    }
    for loss in ledger.claim_everywhere(&SOCKET) {
        report(view, ledger, &loss, "A cgroup or socket filter", "bpftool cgroup tree".to_owned());
    }
}

fn report<'l, 'a>(
    view: &View,
    ledger: &'l mut Ledger<'a>,
    loss: &Loss<'a>,
    program: &str,
    look: String,
) -> &'l mut Finding {
    let finding = ledger.book(RULE.cause, loss);
    finding.summary = format!(
        "{program}{} dropped {}.",
        view.on_device(loss.spot),
        count(loss.packets, "packet")
    );
    finding.remedy("Find the program, and change its policy if these packets are wanted.", look);
    finding
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::traced().device("eth0", None).drops("XDP", "do_xdp_generic", 20), Some(20)),
            (
                Scene::traced()
                    .device("veth0", Some("veth"))
                    .driver("rx_queue_0_xdp_drops", 20)
                    .drops("", "veth_poll", 20),
                Some(20),
            ),
            (
                Scene::counters().device("eth0", None).qdisc("clsact", Some("ffff:fff1"), 20),
                Some(20),
            ),
        ],
        near_miss: vec![Scene::traced().device("eth0", None).drops(
            "SOCKET_FILTER",
            "raw_rcv_skb",
            20,
        )],
    }
}
