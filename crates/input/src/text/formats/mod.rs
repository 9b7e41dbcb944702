//! One reader for each format.

mod bonding;
mod cilium;
mod ethtool;
mod firewall_log;
mod ifconfig;
mod ip_link;
mod iptables;
mod json;
mod kernel_log;
mod load_tests;
mod mtr;
mod nft;
mod openflow;
mod picked_columns;
mod ping;
mod proc_tables;
mod protocols;
mod pwru;
mod sar;
mod sockets;
mod switch;
mod system;
mod tc;
mod tcpdump;
mod trace_events;

use super::block::Reader;

/// Makes the readers of one block. Those that accept the least come first.
pub const FORMATS: &[fn() -> Box<dyn Reader>] = &[
    || Box::new(json::Json::default()),
    || Box::new(picked_columns::PickedColumns::default()),
    || Box::new(trace_events::TraceEvents::default()),
    || Box::new(pwru::read),
    || Box::new(firewall_log::read),
    || Box::new(cilium::read),
    || Box::new(openflow::read),
    || Box::new(tcpdump::Tcpdump::default()),
    || Box::new(kernel_log::read),
    || Box::new(sar::Sar::default()),
    || Box::new(mtr::Mtr::default()),
    || Box::new(iptables::Iptables::default()),
    || Box::new(switch::Switch::default()),
    || Box::new(bonding::Bonding::default()),
    || Box::new(proc_tables::Tables::default()),
    || Box::new(ip_link::IpLink::default()),
    || Box::new(ifconfig::read_table),
    || Box::new(ifconfig::read),
    || Box::new(tc::Tc::default()),
    || Box::new(sockets::Sockets::default()),
    || Box::new(load_tests::LoadTests::default()),
    || Box::new(ping::read),
    || Box::new(protocols::Protocols::default()),
    || Box::new(system::read),
    || Box::new(ethtool::Ethtool::default()),
    || Box::new(nft::Nft::default()),
];
