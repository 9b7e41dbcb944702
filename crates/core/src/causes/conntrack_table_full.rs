//! The connection tracking table had no room for a new connection.

use super::prelude::*;
use super::shared::conntrack;
use crate::census::CROWDED_PERCENT;
use crate::model::{Census, LogLine};

rule! {
    CONNTRACK_TABLE_FULL = "conntrack-table-full",
    title: "conntrack table full",
    needs: &[Need::Conntrack],
    watches: &["drop"],
    log_lines: &["conntrack: table full"],
    overlaps: &[SENDER],
    outranks: &[Cause::CONNTRACK_EVICTION, Cause::FIREWALL_DROP],
    settings: &["nf_conntrack", "ip_local_port_range"],
    meets_merged: Merged::ReceivedUdp,
}

const DOC: &str = "\
When a namespace holds `nf_conntrack_max` entries, the kernel looks for one that is not yet \
assured and evicts it. If it finds none, the new connection's first packet is dropped. \
Clients see connects that take 1, 3 or 7 seconds. Closed TCP connections keep their entries \
for two minutes, so short connections fill the table long before that many are open.

It shows in conntrack's `drop` counter and as \"nf_conntrack: table full\" in the kernel log. \
The trace says NETFILTER_DROP, as it does for firewall rules.

Enlarge the table (about 320 bytes an entry), hold closed connections for less time, or \
exempt traffic that needs no tracking. `dropsleuth conntrack show` tells what fills the table, \
and `dropsleuth conntrack plan` what size it needs.";

const LIMIT: &str = "net.netfilter.nf_conntrack_max";
const ENTRY_BYTES: u64 = 320;
/// A measured growth is not trusted further ahead than this.
const HORIZON_S: f64 = 300.0;

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let logged = view.logged("conntrack: table full");
    for spot in view.namespace_spots() {
        let namespace = view.namespace(spot);
        let usage = namespace
            .peak_conntrack_entries
            .zip(view.sysctl_number(spot, LIMIT).filter(|&limit| limit > 0));
        let is_above = |percent: u64| {
            usage.is_some_and(|(entries, limit)| {
                entries.saturating_mul(100) >= limit.saturating_mul(percent)
            })
        };
        let is_full = is_above(95) || (!logged.is_empty() && !view.recording.scoped);
        // Conntrack also counts some invalid packets as `drop`.
        let all_invalid =
            namespace.conntrack.or_zero("invalid") >= ledger.balance(spot, Conntrack("drop"));
        let loss = (is_full || !all_invalid)
            .then(|| conntrack::claim_drops(ledger, spot, u64::MAX))
            .flatten();
        let measured = namespace.census.filter(|census| census.growth_per_s.is_some());
        let full_in = measured.zip(usage).and_then(|(census, (entries, limit))| {
            let seconds = census.seconds_until_full(entries, limit, conntrack::hold_s(view, spot));
            seconds.filter(|&seconds| seconds < HORIZON_S)
        });
        let finding = match &loss {
            Some(loss) => ledger.book(RULE.cause, loss),
            None if is_above(CROWDED_PERCENT) => {
                ledger.remark(RULE.cause, Confidence::Confirmed, spot)
            }
            None if full_in.is_some() => ledger.remark(RULE.cause, Confidence::Likely, spot),
            None => continue,
        };
        finding.facts.limit = usage.map(|(_, limit)| limit);
        let fill = usage
            .map(|(entries, limit)| format!("{} of {} entries", number(entries), number(limit)));
        if let Some(fill) = &fill {
            finding
                .cite(format!("the table held {fill}"), "nf_conntrack_count and nf_conntrack_max");
        }
        match loss {
            Some(loss) => {
                finding.confidence =
                    if is_full { Confidence::Confirmed } else { Confidence::Likely };
                finding.path = view.lost_after(loss.course(view), "conntrack");
                finding.summary = format!(
                    "The conntrack table was full, so {} that began new connections had to be dropped.",
                    count(loss.packets, "packet")
                );
            }
            None => {
                finding.severity = Severity::Risk;
                finding.summary = format!(
                    "The conntrack table holds {}; when it is full, new connections are dropped.",
                    fill.unwrap_or_default()
                );
            }
        }
        if let Some(seconds) = full_in.filter(|&seconds| seconds >= 1.0) {
            finding.summary += &format!(" As it grows now, that is in {seconds:.0} s.");
        }
        if let Some(census) = namespace.census.filter(|census| census.counted > 0) {
            describe_contents(census, finding);
        }
        advise(view, spot, &logged, finding);
    }
    if !logged.is_empty() && log_stands_alone(view, ledger, RULE.cause, Conntrack("drop")) {
        let finding = ledger.remark(RULE.cause, Confidence::Confirmed, view.nowhere());
        finding.summary =
            "The conntrack table was full, so packets that began new connections were dropped."
                .to_owned();
        finding.next_step(
            "The log is rate-limited; the `drop` counters give the number.",
            command!("conntrack -S"),
        );
        advise(view, view.nowhere(), &logged, finding);
    }
}

fn describe_contents(census: &Census, finding: &mut Finding) {
    // Right after the count itself, since brief reports show only the first few.
    let later = finding.evidence.split_off(finding.evidence.len().min(1));
    if census.is_mostly_closed() {
        let closed = share(census.closed, census.counted);
        finding.summary += &format!(" Closed connections hold {closed} of its entries.");
        finding.cite(census.closed_share(), &census.origin);
    } else {
        let states = census.states.iter().take(3);
        let shares =
            states.map(|state| format!("{} {}", share(state.entries, census.counted), state.name));
        finding.cite(format!("the entries are {}", list(shares, 3)), &census.origin);
    }
    if let Some(arithmetic) = census.arithmetic(finding.facts.limit) {
        finding.cite(arithmetic, &census.origin);
    }
    finding.evidence.extend(later);
}

fn advise(view: &View, spot: Spot, logged: &[&LogLine], finding: &mut Finding) {
    cite_log(finding, logged);
    raise(view, spot, finding, LIMIT, |now| {
        // A limit that was lowered leaves the entries above it in place.
        let held = view.namespace(spot).peak_conntrack_entries.unwrap_or(0);
        let larger = now.max(held).saturating_mul(2).max(1 << 18);
        let mebibytes = larger.saturating_mul(ENTRY_BYTES) >> 20;
        (larger, format!("It is host-wide; a full table then takes about {mebibytes} MiB."))
    });
    let census = view.namespace(spot).census;
    let closed_matter = census.map(|census| census.closed > census.counted / 10);
    conntrack::shorten_time_wait(view, spot, closed_matter, finding);
}

#[cfg(test)]
fn cases() -> Cases {
    let growing = |clients, state, per_second, limit| {
        let census = conntrack::census_of(clients, 100, state, false);
        let scene = Scene::counters().entries(census.counted, limit);
        conntrack::with_census(scene, Census { growth_per_s: Some(per_second), ..census })
    };
    Cases {
        fire: vec![
            (Scene::counters().conntrack("drop", 50).entries(1000, 1000), Some(50)),
            (
                Scene::traced().conntrack("drop", 50).entries(1000, 1000).drops(
                    "NETFILTER_DROP",
                    "nf_hook_slow",
                    50,
                ),
                Some(50),
            ),
            (Scene::counters().conntrack("drop", 0).entries(950, 1000), None),
            (growing(4, "TIME_WAIT", 2000.0, 100_000), None),
            (growing(4, "ESTABLISHED", 500.0, 100_000), None),
            (Scene::pasted().log("nf_conntrack: table full, dropping packet"), None),
        ],
        near_miss: vec![
            // Closed entries leave again, and three clients run out of ports first.
            growing(4, "TIME_WAIT", 500.0, 100_000),
            growing(3, "TIME_WAIT", 2000.0, 100_000),
            growing(4, "ESTABLISHED", 10.0, 100_000),
            Scene::counters().conntrack("drop", 50).conntrack("invalid", 50).entries(10, 1000),
            Scene::traced().conntrack("drop", 0).entries(10, 1000).drops(
                "NETFILTER_DROP",
                "nf_hook_slow",
                50,
            ),
        ],
    }
}
