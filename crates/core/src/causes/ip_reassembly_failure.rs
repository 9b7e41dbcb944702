//! Fragments that never made a whole packet.

use super::prelude::*;

rule! {
    IP_REASSEMBLY_FAILURE = "ip-reassembly-failure",
    title: "fragments not reassembled",
    needs: &[Need::Protocols],
    signatures: &[SIGNATURE, OTHER_FRAGMENTS],
    watches: &["IpReasmTimeout", "Ip6ReasmTimeout"],
    settings: &["frag_", "mtu"],
    is_everyday: true,
}

const DOC: &str = "\
The fragments of a large packet wait until all have arrived. If one is lost on the way, the \
rest are thrown away after `ipfrag_time`; if waiting fragments use more memory than \
`ipfrag_high_thresh`, new ones are refused.

It shows in `IpReasmFails` and `Ip6ReasmFails`, with `IpReasmTimeout` for the first case, \
and as FRAG_REASM_TIMEOUT in the trace. The trace counts fragments; the counters count a \
timed-out packet once.

Avoid fragments where you can. Otherwise look for what drops some of them (firewalls often \
drop all but the first), or raise the memory limit.";

const SIGNATURE: Signature = Signature {
    sites: &[Site::reason("FRAG_*")],
    shared_sites: &[
        Site::function("ip_defrag"),
        Site::function("ip*_frag_queue"),
        Site::function("ip*_expire*"),
        Site::function("ipv6_frag_rcv"),
        Site::function("inet_frag_*"),
        Site::function("nf_ct_frag6_*"),
    ],
    counters: &[Protocol("IpReasmFails"), Protocol("Ip6ReasmFails")],
    hints: &[],
};
/// The counter ticks once for a packet, but each of its fragments is freed.
const OTHER_FRAGMENTS: Signature = Signature { sites: SIGNATURE.shared_sites, ..Signature::NONE };

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let Some(mut loss) = ledger.claim(spot, &SIGNATURE) else { continue };
        if let Some(rest) = ledger.claim(spot, &OTHER_FRAGMENTS) {
            loss.absorb(rest);
        }
        let loss = loss.on_its_device();
        let protocols = &view.namespace(spot).protocols;
        let timeouts = ["IpReasmTimeout", "Ip6ReasmTimeout"]
            .into_iter()
            .find_map(|name| Some(protocols.moved(name)?.evidence(name)));
        let sum = |names: [&str; 2]| {
            protocols.or_zero(names[0]).saturating_add(protocols.or_zero(names[1]))
        };
        let has_reason = |reason| loss.has_site(|site| site.reason.as_deref() == Some(reason));
        let timed_out = timeouts.is_some() || has_reason("FRAG_REASM_TIMEOUT");
        let failed = sum(["IpReasmFails", "Ip6ReasmFails"]);
        let refused = failed.saturating_sub(sum(["IpReasmTimeout", "Ip6ReasmTimeout"]));
        let finding = ledger.book(RULE.cause, &loss);
        finding.evidence.extend(timeouts.clone());
        finding.path = view.lost_after(loss.spot, "reassembly");
        let fragments = count(loss.packets, "fragment");
        if has_reason("FRAG_TOO_FAR") && !timed_out && refused == 0 {
            finding.summary = format!(
                "{fragments} were given up because too many others from their sender came in between."
            );
            finding.remedy(
                "Raise net.ipv4.ipfrag_max_dist, or send packets that fit the path's MTU.",
                None,
            );
            finding.next_step(
                "Read that limit.",
                view.command(spot, "sysctl net.ipv4.ipfrag_max_dist"),
            );
        } else if timed_out && (timeouts.is_none() || refused <= failed / 2) {
            finding.summary = format!("{fragments} waited in vain for the rest of their packets.");
            finding.remedy("Look for loss or a filter on the way here, or send packets that fit the path's MTU.", None);
        } else if protocols.or_zero("IpExtReasmOverlaps") > refused / 2 {
            finding.summary =
                format!("{fragments} could not be reassembled because they overlapped.");
            finding.remedy("Fix the sender, or what cuts its packets up on the way.", None);
        } else {
            finding.summary = format!(
                "{fragments} could not be reassembled: waiting fragments used up their memory, or were invalid."
            );
            allow_more_memory(view, &loss, finding);
        }
    }
}

fn allow_more_memory(view: &View, loss: &Loss, finding: &mut Finding) {
    let counted = |name| view.namespace(loss.spot).protocols.or_zero(name);
    let setting = if loss.has_site(|site| site.function.starts_with("nf_ct_frag6")) {
        "net.netfilter.nf_conntrack_frag6_high_thresh"
    } else if counted("Ip6ReasmFails") > counted("IpReasmFails") {
        "net.ipv6.ip6frag_high_thresh"
    } else {
        "net.ipv4.ipfrag_high_thresh"
    };
    let text = format!("Allow more memory for waiting fragments: {setting}.");
    match view.sysctl_number(loss.spot, setting) {
        Some(now) => {
            let larger = Value::Number(now.saturating_mul(4).max(4 << 20));
            finding.remedy(text, view.set_sysctls(loss.spot, &[(setting, larger)]));
        }
        None => {
            finding.remedy(text, None);
            ask_for_settings(view, loss.spot, finding, &[setting]);
        }
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters().protocol("IpReasmFails", 10).protocol("IpReasmTimeout", 10),
                Some(10),
            ),
            (
                Scene::traced().protocol("IpReasmFails", 10).drops(
                    "",
                    "inet_frag_rbtree_purge",
                    20,
                ),
                Some(20),
            ),
        ],
        near_miss: vec![Scene::traced().protocol("IpReasmReqds", 10).drops(
            "DUP_FRAG",
            "ip_frag_queue",
            2,
        )],
    }
}
