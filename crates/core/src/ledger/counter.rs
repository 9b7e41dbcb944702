//! The counters that the ledger keeps accounts for.

use crate::tables::drivers::{self, Meaning};
use crate::view::{CounterName, Delta, DeviceView, QdiscView, Spot, View};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Counter {
    /// Of a namespace, under nstat's name.
    Protocol(&'static str),
    /// Of a namespace.
    Conntrack(&'static str),
    /// Of a namespace's Open vSwitch datapaths.
    Ovs(&'static str),
    /// Of a device.
    Link(&'static str),
    /// A device's queueing drops.
    Qdisc,
    /// The drops of a device's tc filters.
    Filters,
    /// The drops of a device's XDP program, as its driver counts them.
    Xdp,
}

impl Counter {
    pub fn is_per_device(self) -> bool {
        !matches!(self, Counter::Protocol(_) | Counter::Conntrack(_) | Counter::Ovs(_))
    }

    pub fn change<'a>(self, view: &View<'a>, spot: Spot) -> Option<Delta<'a>> {
        let drops = |qdisc: &QdiscView<'a>| qdisc.stats.get("drops");
        match self {
            Counter::Protocol(name) => view.namespace(spot).protocols.get(name),
            Counter::Conntrack(name) => view.namespace(spot).conntrack.get(name),
            Counter::Ovs(name) => view.namespace(spot).ovs.get(name),
            Counter::Link(name) => view.device(spot)?.stats.get(name),
            Counter::Xdp => Delta::sum(
                drivers::moved(view.device(spot)?, &[Meaning::XdpDrop])
                    .into_iter()
                    .map(|(_, change)| change),
            ),
            Counter::Qdisc => Delta::sum(outermost_qdiscs(view.device(spot)?).filter_map(drops)),
            Counter::Filters => Delta::sum(
                view.device(spot)?
                    .qdiscs
                    .iter()
                    .filter(|qdisc| holds_filters(qdisc))
                    .filter_map(drops),
            ),
        }
    }

    /// As its group of counters lists it. A driver has names of its own for XDP's.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Counter::Protocol(name)
            | Counter::Conntrack(name)
            | Counter::Ovs(name)
            | Counter::Link(name) => Some(name),
            Counter::Qdisc | Counter::Filters => Some("drops"),
            Counter::Xdp => None,
        }
    }

    pub fn read<'a>(self, view: &View<'a>, spot: Spot) -> Option<(CounterName, Delta<'a>)> {
        let device = view.device_name(spot).unwrap_or_default();
        let name = match self {
            Counter::Protocol(name) => {
                CounterName { is_ipv6: name.starts_with("Ip6"), ..CounterName::new("", name) }
            }
            Counter::Conntrack(name) => CounterName::new("conntrack", name),
            Counter::Ovs(name) => CounterName::new("Open vSwitch", name),
            Counter::Link(name) => CounterName::new(device, name),
            Counter::Xdp => CounterName::new(device, "XDP drops"),
            Counter::Qdisc => CounterName::new(device, "qdisc dropped"),
            Counter::Filters => CounterName::new(device, "tc filters dropped"),
        };
        Some((name, self.change(view, spot)?))
    }
}

pub fn holds_filters(qdisc: &QdiscView) -> bool {
    matches!(qdisc.facts.kind.as_str(), "ingress" | "clsact")
}

/// A qdisc's drops include its children's, so only those without a known parent are added up.
fn outermost_qdiscs<'v, 'a>(device: &'v DeviceView<'a>) -> impl Iterator<Item = &'v QdiscView<'a>> {
    let queues = || device.qdiscs.iter().filter(|qdisc| !holds_filters(qdisc));
    let has_root = queues().any(|qdisc| qdisc.facts.parent.is_none());
    let major = |id: &'v str| id.split(':').next().unwrap_or_default();
    queues().filter(move |qdisc| match &qdisc.facts.parent {
        None => true,
        Some(parent) => {
            !has_root && !queues().any(|other| major(&other.facts.handle) == major(parent))
        }
    })
}
