//! Fragments that never made a whole packet.

use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::IpReassemblyFailure,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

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
        let timed_out = timeouts.is_some()
            || loss.has_site(|site| site.reason.as_deref() == Some("FRAG_REASM_TIMEOUT"));
        let finding = ledger.book(RULE.cause, &loss);
        finding.evidence.extend(timeouts);
        finding.path = view.lost_after(loss.spot, "reassembly");
        let fragments = count(loss.packets, "fragment");
        if timed_out {
            finding.summary = format!("{fragments} waited in vain for the rest of their packets.");
            finding.remedy("Look for loss or a filter on the way here, or send packets that fit the path's MTU.", None);
        } else {
            let is_ipv6 = protocols.moved("IpReasmFails").is_none()
                && protocols.moved("Ip6ReasmFails").is_some();
            let setting = if is_ipv6 {
                "net.ipv6.ip6frag_high_thresh"
            } else {
                "net.ipv4.ipfrag_high_thresh"
            };
            let larger = view
                .sysctl_number(spot, setting)
                .map_or(16 << 20, |now| now.saturating_mul(4).max(4 << 20));
            finding.summary = format!(
                "{fragments} could not be reassembled: waiting fragments used up their memory, or were invalid."
            );
            let text = "Allow more memory for waiting fragments.";
            set_in_namespace(view, spot, finding, text, (setting, Value::Number(larger)));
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
