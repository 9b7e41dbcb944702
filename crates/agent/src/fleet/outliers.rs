//! The hosts that stand out for each cause, and what they have in common.

use std::collections::{BTreeMap, BTreeSet};

use dropsleuth_core::report::Cause;
use dropsleuth_core::text::{list, number};
use serde::Serialize;

use super::Host;
use super::shared::{self, Shared};

/// So many times the others' loss stands out.
const FAR_ABOVE: u64 = 10;

/// What the hosts that lose packets to one cause share, and the others do not.
#[derive(Debug, Clone, Serialize)]
pub struct Pattern {
    pub cause: Cause,
    pub summary: String,
    #[serde(flatten)]
    pub shared: Shared,
}

/// Marks the outliers, and gives the patterns in the order of the worst hosts' causes.
pub fn find(hosts: &mut [Host]) -> Vec<Pattern> {
    let mut causes: BTreeMap<Cause, usize> = BTreeMap::new();
    for (rank, host) in hosts.iter().enumerate() {
        host.causes.keys().for_each(|cause| _ = causes.entry(*cause).or_insert(rank));
    }
    let mut causes: Vec<_> = causes.into_iter().collect();
    causes.sort_by_key(|&(cause, rank)| (cause.may_be_intended(), rank));
    let mut patterns = Vec::new();
    for &(cause, _) in &causes {
        let lost = |host: &Host| host.causes.get(&cause).map_or(0, |packets| (*packets).max(1));
        // A missing host is no evidence, nor is one whose source cannot show this cause.
        let sources: BTreeSet<_> =
            hosts.iter().filter(|host| lost(host) > 0).map(|host| host.source).collect();
        let is_peer = |host: &&mut Host| {
            sources.contains(&host.source) && (host.reason.is_none() || lost(host) > 0)
        };
        let mut peers: Vec<_> = hosts.iter_mut().filter(is_peer).collect();
        let bar = bar(peers.iter().map(|host| lost(host)).collect());
        peers.iter_mut().for_each(|host| host.outlier |= lost(host) > bar);
        let above = |bar: u64| {
            let sides: Vec<_> = peers.iter().map(|it| (&it.traits, lost(it) > bar)).collect();
            let has_lesser = peers.iter().any(|host| (1..=bar).contains(&lost(host)));
            Some(pattern(cause, shared::find(&sides, 2 * causes.len())?, has_lesser))
        };
        patterns.extend(above(bar).or_else(|| above(0)));
    }
    patterns
}

/// The loss above which a host stands out: far above the median, or where most hosts lose nothing,
/// above the widest gap between those that lose something.
fn bar(mut losses: Vec<u64>) -> u64 {
    losses.sort_unstable();
    let median = losses[(losses.len() - 1) / 2];
    if median > 0 {
        return median.saturating_mul(FAR_ABOVE);
    }
    let losing = &losses[losses.partition_point(|&lost| lost == 0)..];
    // One host that is far worse than many bad ones does not make those ordinary.
    let upper_half = losing.windows(2).skip(losing.len().saturating_sub(1) / 2);
    let gaps = upper_half.zip((1..=losing.len() / 2).rev()).filter(|(_, above)| *above > 1);
    let widest = gaps.map(|(pair, _)| (pair[1] / pair[0], pair[0])).max();
    widest.filter(|(ratio, _)| *ratio >= FAR_ABOVE).map_or(0, |(_, below)| below)
}

fn pattern(cause: Cause, shared: Shared, has_lesser: bool) -> Pattern {
    let Shared { ref traits, losing, losing_with, others, others_with, .. } = shared;
    let [all, with, rest, rest_with] =
        [losing, losing_with, others, others_with].map(|hosts| number(hosts as u64));
    let summary = format!(
        "{} {all} hosts that lose {}packets to {cause} have {}; {} of the other {rest} {}.",
        if losing_with == losing { "All".to_owned() } else { format!("{with} of the") },
        if has_lesser { "far more " } else { "" },
        list(traits.iter().map(|(name, value)| format!("{name} {value}")), 6),
        if others_with == 0 { "none" } else { &rest_with },
        if others_with > 1 { "do" } else { "does" },
    );
    Pattern { cause, summary, shared }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::Source;

    fn fleet(size: usize, mut make: impl FnMut(usize, &mut Host) -> u64) -> Vec<Host> {
        let host = |index| {
            let mut host = Host { source: Source::Agent, ..Host::default() };
            let lost = make(index, &mut host);
            host.causes.extend((lost > 0).then_some((Cause::NIC_RING_OVERFLOW, lost)));
            host
        };
        (0..size).map(host).collect()
    }

    /// Hosts 0 to 13 have both the new kernel and the driver; many others have one of the two.
    fn mixed(index: usize, host: &mut Host) -> bool {
        host.learn("kernel", if index < 100 { "6.8" } else { "6.1" });
        host.learn("driver", if (14..300).contains(&index) { "mlx5" } else { "ice" });
        host.learn("os", "Debian");
        host.learn("rack", &(index % 25).to_string());
        index < 14
    }

    #[test]
    fn a_pair_of_traits_is_found_where_neither_alone_explains() {
        let mut hosts = fleet(500, |index, host| 400 * u64::from(mixed(index, host)));
        assert_eq!(
            find(&mut hosts)[0].summary,
            "All 14 hosts that lose packets to nic-ring-overflow have driver ice and kernel 6.8; \
             none of the other 486 does."
        );
    }

    #[test]
    fn outliers_are_found_above_a_little_loss_elsewhere() {
        for every in [1, 5] {
            let mut hosts = fleet(500, |index, host| match mixed(index, host) {
                true => 9000,
                false => u64::from(index % every == 0) * (1 + index as u64 % 7),
            });
            let patterns = find(&mut hosts);
            assert_eq!(hosts.iter().filter(|host| host.outlier).count(), 14);
            assert_eq!((patterns[0].shared.losing_with, patterns[0].shared.others_with), (14, 0));
        }
    }

    #[test]
    fn missing_hosts_and_other_sources_do_not_count_as_healthy() {
        let mut hosts = fleet(500, |index, host| {
            host.reason = (index >= 450).then(|| "down".into());
            host.source =
                if (400..450).contains(&index) { Source::NodeExporter } else { host.source };
            u64::from(mixed(index, host))
        });
        assert_eq!(find(&mut hosts)[0].shared.others, 386);
    }

    #[test]
    fn coincidences_are_not_reported() {
        let mut seed = 7u64;
        let mut random = move |below: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) % below
        };
        let mut reported = 0;
        for round in 0..400 {
            let mut hosts = fleet([3, 10, 40, 100][round % 4], |index, host| {
                for (name, values) in [("kernel", 3), ("driver", 2), ("os", 2), ("rack", 12)] {
                    host.learn(name, &random(values).to_string());
                }
                u64::from(index <= round % 5)
            });
            reported += find(&mut hosts).len();
        }
        assert!(reported <= 2, "{reported} patterns in 400 fleets that have none");
    }
}
