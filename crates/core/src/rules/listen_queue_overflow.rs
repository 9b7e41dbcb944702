//! A server did not accept connections in time.

use super::prelude::*;
use super::sockets::{self, Share};
use crate::model::SocketKind;

pub const RULE: Rule = Rule {
    cause: Cause::ListenQueueOverflow,
    needs: &[Need::Protocols],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
Finished handshakes wait in a queue until the server calls `accept`. Its length is the \
smaller of the program's `listen` backlog and `net.core.somaxconn`. While it is full, SYNs \
and final ACKs are dropped, and clients wait a second or more before they try again.

It shows in `ListenOverflows` and `ListenDrops`, and in `ss -lnt` as a Recv-Q above the \
Send-Q. The kernel frees these SYNs as if they were consumed, so drop tracers miss them.

Make the server accept faster. A longer queue rides out bursts.";

const SETTING: &str = "net.core.somaxconn";
const SIGNATURE: Signature = Signature {
    sites: &[Site::reason("TCP_LISTEN_OVERFLOW")],
    counters: &[Protocol("TcpExtListenOverflows"), Protocol("TcpExtTCPReqQFullDrop")],
    ..Signature::NONE
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let Some(loss) = sockets::claim(view, ledger, spot, &SIGNATURE, SocketKind::TcpListener)
        else {
            warn_of_full_queues(view, ledger, spot);
            continue;
        };
        for share in sockets::share_out(view, loss, SocketKind::TcpListener) {
            let finding = share.book(view, ledger, RULE.cause);
            finding.summary = format!(
                "{} did not accept connections in time: {} found its queue{} full.",
                share.subject("A server"),
                count(share.loss.packets, "handshake packet"),
                share.limit().map(|limit| format!(" of {}", number(limit))).unwrap_or_default(),
            );
            advise(view, &share, finding);
        }
        // Old totals hold other, rare refusals as well; they are no second finding.
        if Protocol("TcpExtListenDrops").change(view, spot).is_some_and(|change| change.is_total())
        {
            ledger.debit(spot, Protocol("TcpExtListenDrops"), u64::MAX);
        }
    }
}

fn warn_of_full_queues<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, spot: Spot) {
    let listeners = view
        .namespace(spot)
        .sockets
        .iter()
        .filter(|socket| socket.facts.kind == SocketKind::TcpListener);
    let is_counted = Protocol("TcpExtListenOverflows").change(view, spot).is_some();
    for socket in
        listeners.filter(|socket| sockets::is_full(&socket.facts) && socket.facts.limit > Some(0))
    {
        let share = Share::of(socket, Loss::counted(spot, 0, Vec::new()));
        let finding = share.book(view, ledger, RULE.cause);
        finding.packets = None;
        finding.confidence = Confidence::Likely;
        finding.summary = format!(
            "{} has a full accept queue, so further connection attempts are dropped.",
            share.subject("A server")
        );
        if is_counted {
            finding.severity = Severity::Risk;
        } else {
            finding.next_step(
                "Count the drops.",
                view.command(spot, "nstat -az TcpExtListenOverflows"),
            );
        }
        advise(view, &share, finding);
    }
}

fn advise(view: &View, share: &Share, finding: &mut Finding) {
    let spot = share.loss.spot;
    if !resume_if_stopped(finding, share.owner()) {
        finding.remedy(
            "Make the server accept faster: more workers, or less work between calls of accept.",
            None,
        );
    }
    let longer = share.limit().unwrap_or(0).saturating_mul(4).max(4096);
    match (share.limit(), view.sysctl_number(spot, SETTING)) {
        (Some(backlog), Some(cap)) if backlog < cap => finding.remedy(
            format!("Against bursts, raise the program's listen backlog from {backlog}; {SETTING} allows {cap}."),
            None,
        ),
        (_, cap) => set_in_namespace(
            view,
            spot,
            finding,
            format!(
                "Against bursts, raise {SETTING}{} and the program's listen backlog, then restart the program.",
                cap.map(|cap| format!(" (now {cap})")).unwrap_or_default(),
            ),
            (SETTING, Value::Number(longer.max(cap.unwrap_or(0).saturating_mul(2)))),
        ),
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .protocol("TcpExtListenOverflows", 18)
                    .protocol("TcpExtListenDrops", 18)
                    .socket(SocketKind::TcpListener, 80, 129, 128, 18),
                Some(18),
            ),
            (Scene::pasted().socket(SocketKind::TcpListener, 80, 129, 128, 0), None),
        ],
        near_miss: vec![Scene::counters().protocol("TcpExtListenOverflows", 0).socket(
            SocketKind::TcpListener,
            80,
            100,
            128,
            0,
        )],
    }
}
