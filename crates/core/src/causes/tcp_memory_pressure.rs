//! All TCP sockets together used up the memory that they may have.

use super::prelude::*;

rule! {
    TCP_MEMORY_PRESSURE = "tcp-memory-pressure",
    title: "TCP out of memory",
    needs: &[Need::Protocols],
    signatures: &[NO_MEMORY, CLOSED_WINDOW],
    watches: &["TcpExtTCPMemoryPressures"],
    log_lines: &["TCP: out of memory"],
    outranks: &[Cause::TCP_RCVBUF_OVERFLOW],
    settings: &["tcp_rmem", "tcp_mem"],
    meets_merged: Merged::Received,
}

const DOC: &str = "\
`net.ipv4.tcp_mem` limits the memory of all TCP sockets on the host, in pages. Above its \
second value sockets stop growing their buffers; above the third, incoming segments are \
dropped whatever their own socket's limit. Usually some program has stopped reading many \
connections.

It shows in `TCPMemoryPressures`, in the `mem` figure of `/proc/net/sockstat`, and as \"TCP: \
out of memory\" in the kernel log; the drops themselves are counted in `TCPRcvQDrop` and \
`TCPOFODrop`.

Find the sockets that hold the memory, and raise `tcp_mem` if they are right to.";

const SETTING: &str = "net.ipv4.tcp_mem";
const LEVEL: &str = "tcp_mem_pages";
pub(super) const NO_MEMORY: Signature = Signature {
    sites: &[Site::reason("PROTO_MEM").at("tcp*"), Site::reason("TCP_OFO_QUEUE_PRUNE")],
    shared_sites: &[Site::function("tcp_data_queue*"), Site::function("tcp_drop*")],
    counters: &[Protocol("TcpExtTCPRcvQDrop"), Protocol("TcpExtTCPOFODrop")],
    hints: &[],
};

/// Newer kernels close the window of a socket that got no memory, and drop what follows for that.
const CLOSED_WINDOW: Signature = Signature {
    sites: &[Site::reason("TCP_ZEROWINDOW")],
    shared_sites: NO_MEMORY.shared_sites,
    counters: &[Protocol("TcpExtTCPZeroWindowDrop")],
    hints: &[],
};

fn claim<'a>(view: &View, ledger: &mut Ledger<'a>, spot: Spot) -> Option<Loss<'a>> {
    let mut loss = ledger.claim(spot, &NO_MEMORY)?;
    let is_same_socket = |drops: &TracedDrops| {
        loss.has_site(|site| (site.socket, site.port) == (drops.site.socket, drops.site.port))
    };
    let elsewhere = view.drops.iter().filter(|drops| {
        drops.spot.netns == spot.netns
            && Site::any_matches(CLOSED_WINDOW.sites, drops.site)
            && !is_same_socket(drops)
    });
    let most = elsewhere.fold(ledger.balance(spot, CLOSED_WINDOW.counters[0]), |left, drops| {
        left.saturating_sub(drops.events)
    });
    if let Some(later) = ledger.claim_where(spot, &CLOSED_WINDOW, most, is_same_socket) {
        loss.counters.extend(later.counters.clone());
        loss.absorb(later);
    }
    Some(loss)
}

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let usage = view
        .peak_level(LEVEL)
        .zip(triple(view, view.nowhere(), SETTING).map(|[_, pressure, _]| pressure))
        .filter(|(used, pressure)| used >= pressure);
    let logged = view.logged("TCP: out of memory");
    let entered = view
        .namespaces
        .iter()
        .find_map(|namespace| namespace.protocols.moved("TcpExtTCPMemoryPressures"));
    if usage.is_none() && logged.is_empty() && entered.is_none() {
        return;
    }
    let describe = |spot: Spot, finding: &mut Finding| {
        finding.evidence.extend(entered.map(|change| change.evidence("TcpExtTCPMemoryPressures")));
        if let Some((used, pressure)) = usage {
            finding.cite(
                format!("TCP used {} pages; pressure starts at {}", number(used), number(pressure)),
                "/proc/net/sockstat and tcp_mem",
            );
        }
        cite_log(finding, &logged);
        raise_memory(view, finding, SETTING, LEVEL);
        finding.next_step(
            "Find the sockets that hold the memory, and why they are not read. Each namespace lists only its own.",
            view.command(spot, "ss -tmp"),
        );
    };
    for spot in view.namespace_spots() {
        let Some(loss) = claim(view, ledger, spot) else { continue };
        let finding = ledger.book(RULE.cause, &loss);
        finding.confidence = if usage.is_some() || !logged.is_empty() {
            Confidence::Confirmed
        } else {
            Confidence::Likely
        };
        finding.path = view.lost_after(spot, "TCP memory");
        finding.summary = format!(
            "TCP dropped {} because all its sockets together had used up their memory.",
            count(loss.packets, "segment")
        );
        describe(spot, finding);
    }
    if log_stands_alone(view, ledger, RULE.cause, Protocol("TcpExtTCPRcvQDrop"))
        && !logged.is_empty()
    {
        let finding = ledger.remark(RULE.cause, Confidence::Likely, view.nowhere());
        finding.summary = "TCP ran out of the memory that all its sockets share, and then drops segments and connections.".to_owned();
        describe(view.nowhere(), finding);
    } else if !ledger.has(RULE.cause) {
        let finding = ledger.remark(RULE.cause, Confidence::Likely, view.nowhere());
        finding.severity = Severity::Risk;
        finding.summary = "TCP came under memory pressure: buffers stop growing, and at the limit segments are dropped.".to_owned();
        describe(view.nowhere(), finding);
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .protocol("TcpExtTCPMemoryPressures", 1)
                    .protocol("TcpExtTCPRcvQDrop", 17),
                Some(17),
            ),
            (
                Scene::traced()
                    .protocol("TcpExtTCPMemoryPressures", 1)
                    .protocol("TcpExtTCPRcvQDrop", 17)
                    .protocol("TcpExtTCPZeroWindowDrop", 20)
                    .drops("PROTO_MEM", "tcp_data_queue", 17)
                    .drops("TCP_ZEROWINDOW", "tcp_data_queue", 20),
                Some(37),
            ),
            (Scene::pasted().log("TCP: out of memory -- consider tuning tcp_mem"), None),
        ],
        near_miss: vec![
            Scene::counters()
                .protocol("TcpExtTCPMemoryPressures", 0)
                .protocol("TcpExtTCPRcvQDrop", 17),
        ],
    }
}
