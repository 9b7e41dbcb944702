//! A listener had more unfinished handshakes than its queue holds.

use super::prelude::*;
use super::shared::logged;

rule! {
    SYN_FLOOD = "syn-flood",
    title: "SYN queue full",
    log_lines: &[MESSAGE],
}

const DOC: &str = "\
When a listener's queue of unfinished handshakes is full, the kernel answers with SYN cookies, \
which loses nothing, or drops the SYN if cookies are off. An attack does that, and so does a \
burst of real clients at a small backlog.

It is read from the kernel's `Possible SYN flooding` in text, not on a live host, where dropped \
SYNs are `listen-queue-overflow`.

Keep SYN cookies on. For real clients, raise the program's backlog and `net.core.somaxconn`; \
filter an attack upstream.";

const MESSAGE: &str = "SYN flooding on port ";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    // The port, or in newer kernels the address and port, ends with a full stop.
    let port =
        |text: &'a str| Some(text.split_once(MESSAGE)?.1.split(' ').next()?.trim_end_matches('.'));
    let ports = logged::by_subject(view, &[MESSAGE], port);
    let lines: Vec<_> = ports.values().flatten().copied().collect();
    if lines.is_empty() {
        return;
    }
    let finding = logged::open(view, ledger, RULE.cause, None, &lines);
    let outcome = if lines.iter().any(|line| line.text.contains("Dropping request")) {
        finding
            .remedy("Set net.ipv4.tcp_syncookies to 1, so that a full queue drops no SYN.", None);
        "SYNs were dropped"
    } else {
        (finding.severity, finding.confidence) = (Severity::Risk, Confidence::Possible);
        "SYN cookies were sent, which by itself loses nothing"
    };
    finding.summary = format!(
        "The SYN queue was full on port {}, and {outcome}. The log cannot tell an attack from a small backlog.",
        list(ports.keys(), 4)
    );
    finding.remedy(
        "If the clients are real, raise the program's listen backlog and net.core.somaxconn. Filter an attack upstream.",
        None,
    );
    finding.next_step(
        "See whether anything was dropped. Cookies that are sent and never come back point to an attack.",
        command!("nstat -az TcpExtSyncookiesSent TcpExtSyncookiesRecv TcpExtListenOverflows TcpExtTCPReqQFullDrop"),
    );
}

#[cfg(test)]
fn cases() -> Cases {
    const LINE: &str = "TCP: Possible SYN flooding on port 0.0.0.0:80. Dropping request.";
    Cases {
        fire: vec![(Scene::pasted().log(LINE), None)],
        near_miss: vec![Scene::counters().log(LINE)],
    }
}
