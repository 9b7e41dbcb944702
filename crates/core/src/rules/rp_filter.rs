//! The reverse-path filter refused a packet.

use super::prelude::*;

pub const RULE: Rule = Rule {
    cause: Cause::RpFilter,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
With `rp_filter` set to 1, Linux drops a packet unless the reply would leave by the device \
that it came in on; with 2, unless there is any route back. Asymmetric routing, several \
uplinks and direct server return all trip it. The larger of the `all` value and the device's \
own applies.

It shows in `TcpExtIPReversePathFilter`, as IP_RPFILTER in the trace, and as \"martian \
source\" in the kernel log. tcpdump shows the packets arriving.

Add the missing route back, or loosen the filter.";

const COUNTER: Counter = Protocol("TcpExtIPReversePathFilter");
const SIGNATURE: Signature = Signature {
    sites: &[Site::reason("IP_RPFILTER")],
    shared_sites: &[Site::function("ip_rcv_finish*")],
    counters: &[COUNTER],
    hints: &[],
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in ledger.claim_everywhere(&SIGNATURE) {
        let finding = ledger.book(RULE.cause, &loss);
        finding.place.direction = Some(Direction::Ingress);
        finding.path = view.lost_after(loss.spot, "reverse-path check");
        finding.summary = format!(
            "The reverse-path filter dropped {}{}: the route back to the sender does not lead out the way they came in.",
            count(loss.packets, "packet"),
            view.on_device(loss.spot),
        );
        let source = loss.examples().find_map(|example| example.flow).map(|flow| flow.source);
        finding.remedy(
            "If the sender is genuine, add a route back to it through that device.",
            source.map(|source| view.command(loss.spot, format!("ip route get {source}"))),
        );
        loosen(view, loss.spot, view.device_name(loss.spot), finding);
    }
    let logged = view.logged("martian source");
    if !logged.is_empty() && log_stands_alone(view, ledger, RULE.cause, COUNTER) {
        let device = logged[0]
            .text
            .split_once("on dev ")
            .and_then(|(_, rest)| rest.split_whitespace().next());
        let finding = ledger.remark(RULE.cause, Confidence::Possible, view.nowhere());
        finding.place.device = device.map(str::to_owned);
        finding.summary = "The kernel dropped packets for their source address. The reverse-path filter is the usual \
            reason; a source that is one of the host's own addresses is logged the same way."
            .to_owned();
        cite_log(finding, &logged);
        loosen(view, view.nowhere(), device, finding);
        finding.next_step(
            "See whether the filter's own counter rises.",
            "nstat -az TcpExtIPReversePathFilter".to_owned(),
        );
    }
}

fn loosen(view: &View, spot: Spot, device: Option<&str>, finding: &mut Finding) {
    // sysctl writes a dot in a device's name as a slash.
    let setting = |name: &str| format!("net.ipv4.conf.{}.rp_filter", name.replace('.', "/"));
    let names: Vec<String> = ["all"].into_iter().chain(device).map(setting).collect();
    let mode = names.iter().filter_map(|name| view.sysctl_number(spot, name)).max();
    if let Some(mode @ 1..) = mode {
        finding.cite(
            format!("rp_filter is {mode} ({})", if mode == 1 { "strict" } else { "loose" }),
            "sysctl",
        );
    }
    let assign = |names: &[String], value: u8| {
        let words: Vec<_> =
            names.iter().map(|name| shell_word(&format!("{name}={value}"))).collect();
        view.command(spot, format!("sysctl -w {}", words.join(" ")))
    };
    match mode {
        Some(2) => finding
            .remedy("Or turn the filter off, which lets forged sources in.", assign(&names, 0)),
        _ => finding.remedy(
            "For asymmetric routes, loosen the filter so that any route back will do.",
            assign(&names[names.len() - 1..], 2),
        ),
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::counters().protocol("TcpExtIPReversePathFilter", 15), Some(15)),
            (
                Scene::traced().protocol("TcpExtIPReversePathFilter", 15).drops(
                    "",
                    "ip_rcv_finish_core",
                    15,
                ),
                Some(15),
            ),
            (
                Scene::pasted().log("IPv4: martian source 10.0.5.122 from 10.1.4.1, on dev br0"),
                None,
            ),
        ],
        near_miss: vec![
            Scene::traced()
                .protocol("TcpExtIPReversePathFilter", 0)
                .drops("", "ip_rcv_finish_core", 15)
                .multicast(),
        ],
    }
}
