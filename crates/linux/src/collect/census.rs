//! When to count what a connection tracking table holds: on request, or under pressure.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use dropsleuth_core::census::is_crowded;
use dropsleuth_core::model::{Conntrack, Namespace, NetnsId, Snapshot};

use super::conntrack::{self, Access};
use super::gaps::{self, Gaps};
use super::place::{Place, Reach, Visitor};
use super::{Collector, Module, conntrack_dump, sysctls};

const LIMIT: &str = "net.netfilter.nf_conntrack_max";
const TABLE: &str = "the conntrack table";
/// A table of the usual size is read whole, and a larger one sampled.
const MOST_ENTRIES_WATCHED: u64 = 300_000;
const SHORTEST_PAUSE: Duration = Duration::from_secs(60);
/// In the long run, censuses take one part in this many of a CPU.
const CPU_SHARE: u32 = 200;
/// They may run ahead of that share by this much, so that a short watch gets its evidence.
const ADVANCE: Duration = Duration::from_secs(2);
/// Long enough to notice a table that fills fast, and then to measure how fast.
const GLANCE: Duration = Duration::from_millis(20);
const CLOSER_LOOK: Duration = Duration::from_secs(1);
const WORRYING: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Schedule {
    tables: HashMap<NetnsId, Watched>,
    /// When the CPU time spent so far will have been earned.
    paid_off: Option<Instant>,
}

#[derive(Debug, Default)]
struct Watched {
    refusals: Option<u64>,
    /// The last census, and whether the table was refusing connections then.
    counted: Option<(Instant, bool)>,
}

impl Schedule {
    /// Whether a table is due. Never at its first sight, so that a watch starts without delay.
    fn wants(&mut self, id: NetnsId, table: &Conntrack, limit: u64, now: Instant) -> bool {
        let watched = self.tables.entry(id).or_default();
        // Failed inserts raise it as well.
        let refusals = table.stats.get("drop").unwrap_or(0);
        let Some(before) = watched.refusals.replace(refusals) else { return false };
        let is_refusing = refusals > before;
        let is_due = watched.counted.is_none_or(|(then, was_refusing)| {
            now >= then + SHORTEST_PAUSE || (is_refusing && !was_refusing)
        });
        let is_affordable = self.paid_off.is_none_or(|then| then <= now + ADVANCE * CPU_SHARE);
        let is_pressed = is_refusing || is_crowded(table.entries.unwrap_or(0), limit);
        let wanted = is_pressed && is_due && is_affordable;
        if wanted {
            watched.counted = Some((now, is_refusing));
        }
        wanted
    }

    fn spend(&mut self, start: Instant, took: Duration) {
        self.paid_off =
            Some(self.paid_off.map_or(start, |then| then.max(start)) + took * CPU_SHARE);
    }
}

impl Collector {
    /// Adds a census to the tables that are nearly full or refusing connections, now and then.
    pub fn add_censuses(&mut self, snapshot: &mut Snapshot) {
        let limit = limit(snapshot);
        self.censuses.tables.retain(|id, _| self.survey.discovery.places.contains_key(id));
        for namespace in &mut snapshot.namespaces {
            let (Some(table), start) = (&mut namespace.conntrack, Instant::now()) else { continue };
            if self.censuses.wants(namespace.id, table, limit, start)
                && Access::probe() == Access::Netlink
            {
                let census = self.visit(namespace.id, |reach| {
                    matches!(reach, Reach::Inside).then_some(())?;
                    conntrack_dump::census(table, MOST_ENTRIES_WATCHED).ok()
                });
                table.census = census.map(Box::new);
                self.censuses.spend(start, start.elapsed());
            }
        }
    }

    /// Only the connection tracking tables, each with a whole census. Their growth is measured
    /// for `watch`; without it, for a second if one seems to be filling.
    pub fn conntrack_tables(&mut self, watch: Option<Duration>) -> Snapshot {
        let (mut snapshot, mut gaps) = (Snapshot::default(), Gaps::default());
        self.survey.discovery.refresh(true);
        let chosen = self.survey.chosen.as_ref();
        let all = self.survey.discovery.places.values();
        let places: Vec<_> =
            all.filter(|place| chosen.is_none_or(|ids| ids.contains_key(&place.id))).collect();
        snapshot.sysctls = sysctls::read(&[LIMIT]);
        let limit = limit(&snapshot);
        let read = Visitor::run(&self.own, |visitor| {
            let mut tables = Vec::new();
            for place in &places {
                gaps.set_place(Some(place.label()));
                tables.extend(Reading::take(visitor, place, &mut gaps));
            }
            measure_growth(visitor, &mut tables, limit, watch);
            tables.into_iter().map(|table| table.namespace).collect()
        });
        gaps.set_place(None);
        snapshot.namespaces = gaps.check(TABLE, read).unwrap_or_default();
        snapshot.unchecked = gaps.into_unchecked();
        snapshot
    }
}

fn limit(snapshot: &Snapshot) -> u64 {
    snapshot.sysctls.get(LIMIT).and_then(|limit| limit.parse().ok()).unwrap_or(0)
}

struct Reading<'a> {
    place: &'a Place,
    namespace: Namespace,
    /// Listing a table frees its expired entries, so only the second is a fair baseline.
    before_listing: Size,
    after_listing: Size,
}

#[derive(Clone, Copy)]
struct Size(Instant, u64);

impl Size {
    fn here() -> Option<Self> {
        let entries = sysctls::value("net.netfilter.nf_conntrack_count")?.parse().ok()?;
        Some(Self(Instant::now(), entries))
    }

    fn of(visitor: &mut Visitor<'_>, place: &Place) -> Option<Self> {
        matches!(visitor.visit(place), Reach::Inside).then(Self::here)?
    }

    fn growth_since(self, earlier: Self) -> f64 {
        (self.1 as f64 - earlier.1 as f64) / (self.0 - earlier.0).as_secs_f64()
    }
}

impl<'a> Reading<'a> {
    fn take(visitor: &mut Visitor<'_>, place: &'a Place, gaps: &mut Gaps) -> Option<Self> {
        match visitor.visit(place) {
            Reach::Inside => {}
            Reach::Gone => return None,
            Reach::Outside(_) | Reach::Refused(_) => {
                gaps.add(TABLE, gaps::privileges());
                return None;
            }
        }
        let access = Access::probe();
        let before_listing = Size::here()?;
        let mut table = conntrack::read(access, &mut Gaps::default())?;
        // Listing walks the hash table that all namespaces share, even for an empty one.
        if before_listing.1 > 0 && access == Access::Netlink {
            table.census =
                gaps.check(TABLE, conntrack_dump::census(&table, u64::MAX)).map(Box::new);
        } else if before_listing.1 > 0 {
            gaps.add(TABLE, Module::ConntrackNetlink.advice());
        }
        let after_listing = Size::here()?;
        table.entries = Some(after_listing.1);
        let sysctls = sysctls::read(&["net.netfilter.nf_conntrack_tcp_timeout_time_wait"]);
        let namespace = Namespace { conntrack: Some(table), sysctls, ..place.blank() };
        Some(Self { place, namespace, before_listing, after_listing })
    }
}

fn measure_growth(
    visitor: &mut Visitor<'_>,
    tables: &mut [Reading],
    limit: u64,
    watch: Option<Duration>,
) {
    let Some(first) = tables.first() else { return };
    std::thread::sleep(GLANCE.saturating_sub(first.before_listing.0.elapsed()));
    let mut in_use = tables.iter().filter(|table| table.after_listing.1 > 0);
    let is_filling = in_use.any(|table| {
        Size::of(visitor, table.place).is_some_and(|now| {
            let room = limit.saturating_sub(now.1) as f64;
            now.growth_since(table.before_listing) * WORRYING.as_secs_f64() > room && room > 0.0
        })
    });
    let Some(watch) = watch.or(is_filling.then_some(CLOSER_LOOK)) else { return };
    std::thread::sleep(watch);
    for table in tables {
        let now = Size::of(visitor, table.place);
        if let Some((now, conntrack)) = now.zip(table.namespace.conntrack.as_mut()) {
            conntrack.entries = Some(now.1);
            if now.1 > 0 {
                conntrack.census.get_or_insert_default().growth_per_s =
                    Some(now.growth_since(table.after_listing));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use dropsleuth_core::model::Counters;

    use super::*;

    /// The seconds of ten minutes at which a table of up to 1,000 entries is counted.
    fn counted_at(entries: u64, drops: impl Fn(u64) -> u64, took: Duration) -> Vec<u64> {
        let (mut schedule, start) = (Schedule::default(), Instant::now());
        let is_counted = |second: &u64| {
            let stats = Counters::from_values("", [("drop", drops(*second))]);
            let table = Conntrack { entries: Some(entries), stats, census: None };
            let now = start + Duration::from_secs(*second);
            schedule.wants(1, &table, 1000, now) && {
                schedule.spend(now, took);
                true
            }
        };
        (0..600).filter(is_counted).collect()
    }

    #[test]
    fn only_pressure_brings_a_census_and_not_often() {
        let quick = Duration::from_millis(1);
        assert!(counted_at(500, |_| 7, quick).is_empty());
        assert_eq!(counted_at(900, |_| 0, quick)[..3], [1, 61, 121]);
        assert_eq!(counted_at(900, |second| second.saturating_sub(9), quick)[..3], [1, 10, 70]);
        assert_eq!(counted_at(900, |_| 0, Duration::from_secs(3)), [1, 201]);
    }
}
