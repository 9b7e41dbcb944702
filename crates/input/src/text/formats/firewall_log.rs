//! Lines of netfilter's LOG target, as UFW, firewalld and others write them.

use std::net::IpAddr;

use dropsleuth_core::model::Listing;

use crate::text::block::{Block, Row};
use crate::text::words::value_of;

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    let (start, _) = row.text.split_once("IN=").filter(|(_, rest)| rest.contains(" OUT="))?;
    let field = |name| value_of(&row.words, name).filter(|value| !value.is_empty());
    let (source, destination) = (field("SRC=")?, field("DST=")?);
    // Only the rule's own prefix tells what became of the packet.
    let prefix = start.rsplit_once("kernel:").map_or(start, |(_, rest)| rest).to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| prefix.contains(word));
    let is_group = destination.parse().is_ok_and(|it: IpAddr| it.is_multicast())
        || destination == "255.255.255.255"
        || field("MAC=").is_some_and(|mac| mac.starts_with("ff:ff:ff:ff:ff:ff"));
    let listing = match says(&["block", "drop", "reject", "deny", "denied"]) {
        true if is_group => Listing::LoggedBroadcast,
        true if says(&["invalid"]) => Listing::LoggedInvalid,
        true => Listing::LoggedDrop,
        false if says(&["allow", "accept", "audit", "trace:"]) => return Some(()),
        false if says(&["invalid", "nf_ct_"]) => Listing::LoggedInvalid,
        false => Listing::LoggedWithoutVerdict,
    };
    let incoming =
        row.text[start.len() + "IN=".len()..].split(' ').next().filter(|it| !it.is_empty());
    let port = field("DPT=").map(|port| format!(" port {port}")).unwrap_or_default();
    let name = format!("{} from {source} to {destination}{port}", field("PROTO=").unwrap_or("IP"));
    block.listed(listing, incoming.or(field("OUT=")), &name).value += 1;
    Some(())
}
