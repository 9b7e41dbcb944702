//! A TCP socket had no room for a segment.

use super::prelude::*;
use super::shared::sockets;
use super::tcp_memory_pressure::NO_MEMORY;
use crate::model::SocketKind;

rule! {
    TCP_RCVBUF_OVERFLOW = "tcp-rcvbuf-overflow",
    title: "TCP receive buffer full",
    needs: &[Need::Protocols],
    signatures: &[NO_ROOM],
    watches: &["TcpExtTCPBacklogDrop"],
    outranks: &[Cause::LISTEN_QUEUE_OVERFLOW],
    settings: &["core.rmem_", "tcp_rmem"],
    meets_merged: Merged::Received,
}

const DOC: &str = "\
TCP's window normally keeps the sender from overfilling the receiver. Segments are still \
dropped when they take far more memory than their payload, when the buffer was shrunk after \
the window was promised, when a sender ignores a closed window, or when they pile up while \
the program holds the socket. The sender resends them, so the cost is delay.

It shows in `TCPRcvQDrop`, `TCPOFODrop`, `TCPBacklogDrop` and `TCPZeroWindowDrop`, and in \
the socket's own drops.

Leave the buffer size to the kernel instead of setting `SO_RCVBUF`, and raise `tcp_rmem` if \
that is the limit.";

const SETTING: &str = "net.ipv4.tcp_rmem";
const NO_ROOM: Signature = Signature {
    sites: &[
        Site::reason("SOCKET_BACKLOG"),
        Site::reason("TCP_ZEROWINDOW"),
        Site::reason("SOCKET_RCVBUFF").at("tcp*"),
    ],
    shared_sites: &[
        Site::function("tcp_v*_rcv"),
        Site::function("tcp_data_queue*"),
        Site::function("tcp_drop*"),
    ],
    counters: &[Protocol("TcpExtTCPBacklogDrop"), Protocol("TcpExtTCPZeroWindowDrop")],
    hints: &[],
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let parts =
            [NO_MEMORY, NO_ROOM].into_iter().filter_map(|signature| ledger.claim(spot, &signature));
        let Some(loss) = parts.reduce(|mut all, part| {
            all.counters.extend(part.counters.clone());
            all.absorb(part);
            all
        }) else {
            continue;
        };
        for share in sockets::share_out(view, loss, SocketKind::Tcp) {
            let finding = share.book(view, ledger, RULE.cause);
            finding.summary = format!(
                "{} had no room for {}; the sender must send them again.",
                share.subject("A TCP socket"),
                count(share.loss.packets, "segment"),
            );
            resume_if_stopped(finding, share.owner());
            finding.remedy("Have the program read sooner, and leave SO_RCVBUF unset so that the kernel sizes the buffer.", None);
            allow_growth(view, spot, share.limit(), finding);
        }
    }
}

/// The kernel grows a buffer up to exactly the setting's last number; any other size is not its doing.
fn allow_growth(view: &View, spot: Spot, limit: Option<u64>, finding: &mut Finding) {
    const LARGEST: u64 = 1 << 30;
    match (limit, triple(view, spot, SETTING)) {
        (Some(limit), Some([least, usual, most])) if limit == most && most < LARGEST => {
            let text = format!("Let buffers grow beyond {} bytes.", number(most));
            let larger = Value::Triple([least, usual, (most * 2).min(LARGEST)]);
            finding.remedy(text, view.set_sysctls(spot, &[(SETTING, larger)]));
        }
        (Some(_), Some(_)) => {}
        (Some(_), None) => ask_for_settings(view, spot, finding, &[SETTING]),
        (None, _) => finding.next_step(
            format!(
                "Read the buffer's size (rb). If it is the last number of {SETTING}, raise that."
            ),
            view.command(spot, "ss -tmn"),
        ),
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .protocol("TcpExtTCPRcvQDrop", 4)
                    .protocol("TcpExtTCPBacklogDrop", 3),
                Some(7),
            ),
            (
                Scene::traced().protocol("TcpExtTCPZeroWindowDrop", 4).drops(
                    "TCP_ZEROWINDOW",
                    "tcp_data_queue",
                    4,
                ),
                Some(4),
            ),
        ],
        near_miss: vec![Scene::traced().protocol("TcpExtPruneCalled", 4).drops(
            "TCP_OLD_DATA",
            "tcp_data_queue",
            4,
        )],
    }
}
