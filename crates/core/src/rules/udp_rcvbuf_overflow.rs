//! A UDP socket's receive buffer was full.

use super::prelude::*;
use super::sockets::{self, Share};
use crate::model::SocketKind;
use crate::plan::{Fix, Knob};

pub const RULE: Rule = Rule {
    cause: Cause::UdpRcvbufOverflow,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
Datagrams wait in the socket's receive buffer until the program reads them, and are dropped \
when it is full. Each is charged by the memory that holds it (its true size), which can be \
several times its payload. The buffer is `net.core.rmem_default`, or twice what the program \
asks for with `SO_RCVBUF`; a request above `net.core.rmem_max` is cut down without an error.

It shows in `UdpRcvbufErrors`, `UdpInErrors` and the socket's drops, all for the same \
datagram, and as SOCKET_RCVBUFF in the trace.

A larger buffer rides out bursts and pauses. If the reader is slower than the sender all the \
time, only a faster reader helps.";

const MAX: &str = "net.core.rmem_max";
const DEFAULT: &str = "net.core.rmem_default";
const SMALLEST_ADVISED: u64 = 1 << 20;
const LARGEST_ADVISED: u64 = 64 << 20;
/// What a full-size Ethernet frame is usually charged.
const USUAL_TRUE_SIZE: u64 = 2304;

const SIGNATURE: Signature = Signature {
    sites: &[
        Site::reason("SOCKET_RCVBUFF").at("*udp*"),
        Site::reason("SOCKET_RCVBUFF").at(""),
        Site::reason("PROTO_MEM").at("*udp*"),
    ],
    shared_sites: &[Site::function("*udp*_queue_rcv*")],
    counters: &[
        Protocol("UdpRcvbufErrors"),
        Protocol("Udp6RcvbufErrors"),
        Protocol("UdpMemErrors"),
        Protocol("Udp6MemErrors"),
    ],
    hints: &[],
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let Some(loss) = sockets::claim(view, ledger, spot, &SIGNATURE, SocketKind::Udp) else {
            continue;
        };
        for share in sockets::share_out(view, loss, SocketKind::Udp) {
            let finding = share.book(view, ledger, RULE.cause);
            finding.summary = format!(
                "{} did not read fast enough: {} found its receive buffer{} full.",
                share.subject("A program"),
                count(share.loss.packets, "datagram"),
                share
                    .limit()
                    .map(|limit| format!(" of {} bytes", number(limit)))
                    .unwrap_or_default(),
            );
            resume_if_stopped(finding, share.owner());
            if share.loss.counters.iter().all(|(name, _)| name.ends_with("MemErrors"))
                && !share.loss.counters.is_empty()
            {
                finding.remedy(
                    "All UDP sockets together reached net.ipv4.udp_mem: raise it.",
                    "sysctl net.ipv4.udp_mem".to_owned(),
                );
            }
            enlarge(view, &share, finding);
            finding.remedy("If the drops are steady, no buffer is enough: read faster, or spread over sockets with SO_REUSEPORT.", None);
        }
    }
}

/// A buffer that would have held the largest burst, within reason.
fn advised_size(share: &Share) -> u64 {
    let true_size = share
        .loss
        .examples()
        .map(|example| u64::from(example.true_size))
        .max()
        .unwrap_or(USUAL_TRUE_SIZE);
    let burst = share
        .loss
        .traced
        .iter()
        .map(|drops| drops.largest_burst)
        .max()
        // One burst can straddle a few snapshots.
        .map_or(share.loss.packets, |burst| burst.saturating_mul(4).min(share.loss.packets));
    let limit = share.limit().unwrap_or(0).min(1 << 30);
    let needed = burst
        .saturating_mul(true_size)
        .saturating_add(limit)
        .clamp(SMALLEST_ADVISED, LARGEST_ADVISED);
    needed.max(limit * 2).next_power_of_two().min(1 << 30)
}

fn enlarge(view: &View, share: &Share, finding: &mut Finding) {
    let (spot, size) = (share.loss.spot, advised_size(share));
    let (max, default) = (view.sysctl_number(spot, MAX), view.sysctl_number(spot, DEFAULT));
    let chosen = share.loss.examples().find_map(|example| example.buffer_chosen);
    // The kernel doubles a request, to allow for its own overhead.
    let request = size / 2;
    let raise_max = [(MAX, Value::Number(request))];
    if let Some((owner, socket)) = share.owner().zip(share.inode()) {
        finding.fixes.push(Fix {
            spot: Some(spot),
            knob: Knob::SocketBuffer { pid: owner.pid, socket },
            new: Value::Number(size),
            why: format!(
                "Enlarge the open socket of {}, so that it needs no restart.",
                share.subject("")
            ),
        });
    }
    match (share.limit(), max) {
        (Some(limit), Some(max)) if limit == max.saturating_mul(2) && chosen != Some(false) => {
            finding.summary += &format!(" {MAX} capped what the program asked for.");
            finding.cite(
                format!(
                    "the limit is exactly 2 x {MAX} ({}): the request was cut down",
                    number(max)
                ),
                "sysctl",
            );
            set_on_host(
                finding,
                format!(
                    "Raise {MAX} from {} (host-wide) and restart the program; it must ask for {} bytes or more.",
                    number(max),
                    number(request)
                ),
                &raise_max,
            );
        }
        (Some(limit), _)
            if chosen == Some(true) || default.is_some_and(|default| default != limit) =>
        {
            let ask = format!(
                "The program set SO_RCVBUF to {} bytes: have it ask for {}",
                number(limit / 2),
                number(request)
            );
            match max.is_some_and(|max| max >= request) {
                true => finding.remedy(format!("{ask}, which {MAX} allows."), None),
                false => set_on_host(
                    finding,
                    format!("{ask}, and raise {MAX} (host-wide) to allow that."),
                    &raise_max,
                ),
            }
        }
        _ => set_on_host(
            finding,
            format!(
                "Give sockets {} bytes, by SO_RCVBUF or by the host-wide default, and restart the program.",
                number(size)
            ),
            &[(MAX, Value::Number(size.max(max.unwrap_or(0)))), (DEFAULT, Value::Number(size))],
        ),
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .protocol("UdpRcvbufErrors", 300)
                    .protocol("UdpInErrors", 300)
                    .socket(SocketKind::Udp, 53, 4000, 4096, 300),
                Some(300),
            ),
            (
                Scene::traced()
                    .protocol("Udp6RcvbufErrors", 300)
                    .protocol("Udp6InErrors", 300)
                    .drops("", "udpv6_queue_rcv_one_skb", 300),
                Some(300),
            ),
            (Scene::pasted().socket(SocketKind::Udp, 53, 4000, 4096, 300), Some(300)),
        ],
        near_miss: vec![
            Scene::counters()
                .protocol("UdpRcvbufErrors", 0)
                .protocol("UdpInCsumErrors", 9)
                .protocol("UdpInErrors", 9)
                .socket(SocketKind::Udp, 53, 0, 4096, 9),
        ],
    }
}
