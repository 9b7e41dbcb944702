//! What a census says about the future, and the sentences that spell it out.

use crate::model::{Census, Crowd, NatPool, RangeFrom};
use crate::text::{count, number, share};

/// From this share of its limit on, a table or a range of ports is worth a warning.
pub const CROWDED_PERCENT: u64 = 80;
/// Linux's `ip_local_port_range`, 32768 to 60999.
const CLIENT_PORTS: u64 = 28_232;

pub fn is_crowded(used: u64, limit: u64) -> bool {
    limit > 0 && used.saturating_mul(100) >= limit.saturating_mul(CROWDED_PERCENT)
}

impl Census {
    pub fn is_mostly_closed(&self) -> bool {
        self.closed > self.counted / 2
    }

    /// `None` if it is not growing, or if closed entries will leave as fast as they come before
    /// it is full.
    pub fn seconds_until_full(&self, entries: u64, limit: u64, hold_s: u64) -> Option<f64> {
        let estimate = self.new_per_s.zip(self.expiring_per_s).map(|(new, old)| new - old);
        let growth = self.growth_per_s.or(estimate).filter(|&growth| growth > 0.0)?;
        let room = limit.saturating_sub(entries) as f64;
        if self.is_mostly_closed() && !self.partial {
            let by_time = growth.max(self.new_per_s.unwrap_or(0.0)) * hold_s as f64;
            let whole_crowd = self.crowd.as_ref().filter(|crowd| crowd.entries > entries / 10 * 9);
            let by_ports = whole_crowd.and_then(Crowd::most_entries);
            let most_closed = by_ports.map_or(by_time, |most| by_time.min(most as f64));
            if most_closed - (self.closed as f64) < room {
                return None;
            }
        }
        Some(room / growth)
    }

    /// `4 clients x 28,232 ports = 112,928 of 131,072 entries, all to tcp 10.0.0.9:80`.
    pub fn arithmetic(&self, limit: Option<u64>) -> Option<String> {
        let crowd = self.crowd.as_ref().filter(|crowd| !self.partial && crowd.clients > 0)?;
        let ports = crowd.entries / crowd.clients;
        if ports < 10 || crowd.entries < self.counted / 4 {
            return None;
        }
        let about = if ports * crowd.clients == crowd.entries { "" } else { "about " };
        let of_limit = limit.map(|limit| format!(" of {}", number(limit))).unwrap_or_default();
        let mut text = format!(
            "{} x {about}{} ports = {}{of_limit} entries, all to {}",
            count(crowd.clients, "client"),
            number(ports),
            number(crowd.entries),
            crowd.destination
        );
        let ceiling = crowd.most_entries().filter(|&most| most > crowd.entries);
        if let Some(most) = ceiling.filter(|_| self.is_mostly_closed()) {
            let ports = number(CLIENT_PORTS);
            text += &format!("; with the usual {ports} ports each, up to {}", number(most));
        }
        Some(text)
    }

    /// `112,928 of the entries (99.9%) are closed TCP connections`.
    pub fn closed_share(&self) -> String {
        let whole =
            if self.partial { format!("{} sampled", number(self.counted)) } else { "the".into() };
        let (closed, share) = (number(self.closed), share(self.closed, self.counted));
        format!("{closed} of {whole} entries ({share}) are closed TCP connections")
    }

    /// Takes the ports in use for the rule's range where they are far narrower than the default.
    ///
    /// Only for a kernel that has met taken ports: it then picks at random over the whole range,
    /// so a few picks show its width.
    pub fn infer_nat_ranges(&mut self) {
        const PICKS: u64 = 8;
        for pool in &mut self.nat {
            let span = u64::from(pool.highest_port.saturating_sub(pool.lowest_port)) + 1;
            if pool.remapped >= PICKS && span < pool.range * 2 / 3 {
                (pool.range, pool.range_from) = (span, RangeFrom::Observed);
            }
        }
    }

    /// The pool with the largest share of its ports in use.
    pub fn fullest_nat_pool(&self) -> Option<&NatPool> {
        let fill = |pool: &NatPool| pool.ports.saturating_mul(1000) / pool.range.max(1);
        self.nat.iter().rev().max_by_key(|pool| fill(pool))
    }
}

impl Crowd {
    /// Unknown if the clients already use more ports than is usual.
    fn most_entries(&self) -> Option<u64> {
        Some(self.clients.saturating_mul(CLIENT_PORTS)).filter(|&most| most >= self.entries)
    }
}

impl NatPool {
    pub fn describe(&self) -> String {
        let range = match self.range_from {
            RangeFrom::Observed => format!(" from {} to {}", self.lowest_port, self.highest_port),
            RangeFrom::Default | RangeFrom::Given => String::new(),
        };
        let closed = match self.closed {
            0 => String::new(),
            closed => format!(", {} of them for closed connections", number(closed)),
        };
        format!(
            "{} uses {} of the {} ports{range} towards {}{closed}",
            self.address,
            number(self.ports),
            number(self.range),
            self.destination
        )
    }
}
