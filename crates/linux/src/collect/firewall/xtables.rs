//! iptables' matches and targets, which both its legacy and its nftables form use.

use dropsleuth_core::firewall::{
    Action, Condition, DESTINATION_PORT, Field, Rule, SOURCE_PORT, TCP_FLAGS, Values,
};

use crate::netlink::Bytes;

pub fn add_match(rule: &mut Rule, name: &str, revision: u32, info: Bytes<'_>) {
    let conditions = match (name, revision) {
        ("comment", _) => return rule.comment = Some(info.text().into_owned()),
        ("tcp", 0) => tcp(info),
        ("udp", 0) => info.u8_at(8).and_then(|inverted| ports(info, inverted)),
        ("multiport", 1) => multiport(info).map(|condition| vec![condition]),
        _ => None,
    };
    rule.conditions.extend(conditions.unwrap_or(vec![Condition::UNKNOWN]));
}

pub fn add_target(rule: &mut Rule, name: &str) {
    match name {
        "REJECT" => rule.action = Action::Drop("reject"),
        "NFQUEUE" => rule.perhaps(Action::Drop("queue")),
        "SYNPROXY" | "TPROXY" => rule.perhaps(Action::Drop("proxy")),
        "LOG" | "NFLOG" | "MARK" | "CONNMARK" | "CT" | "NOTRACK" | "TCPMSS" | "TRACE" => {}
        _ => rule.perhaps(Action::Accept),
    }
}

fn port_at(info: Bytes<'_>, offset: usize) -> Option<Vec<u8>> {
    Some(info.u16_at(offset)?.to_be_bytes().to_vec())
}

fn among(field: Field, ranges: Vec<(Vec<u8>, Vec<u8>)>, negated: bool) -> Condition {
    Condition { field, mask: Vec::new(), values: Values::Ranges(ranges), negated }
}

fn ports(info: Bytes<'_>, inverted: u8) -> Option<Vec<Condition>> {
    let mut conditions = Vec::new();
    for (field, offset, bit) in [(SOURCE_PORT, 0, 1), (DESTINATION_PORT, 4, 2)] {
        let range = (port_at(info, offset)?, port_at(info, offset + 2)?);
        if range.0 != [0, 0] || range.1 != [0xff, 0xff] || inverted & bit != 0 {
            conditions.push(among(field, vec![range], inverted & bit != 0));
        }
    }
    Some(conditions)
}

fn tcp(info: Bytes<'_>) -> Option<Vec<Condition>> {
    let [option, mask, flags, inverted] = info.array_at(8)?;
    let mut conditions = ports(info, inverted)?;
    if mask != 0 {
        conditions.push(Condition::equals(TCP_FLAGS, &[flags], inverted & 4 != 0).masked(&[mask]));
    }
    conditions.extend((option != 0).then_some(Condition::UNKNOWN));
    Some(conditions)
}

fn multiport(info: Bytes<'_>) -> Option<Condition> {
    let [which, count] = info.array_at(0)?;
    let field = *[SOURCE_PORT, DESTINATION_PORT].get(usize::from(which))?;
    let (mut ranges, mut index) = (Vec::new(), 0);
    while index < usize::from(count) {
        let last = index + usize::from(info.u8_at(32 + index)? != 0);
        ranges.push((port_at(info, 2 + 2 * index)?, port_at(info, 2 + 2 * last)?));
        index = last + 1;
    }
    Some(among(field, ranges, info.u8_at(47)? != 0))
}
