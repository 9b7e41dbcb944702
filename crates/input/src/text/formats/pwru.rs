//! The drops among the functions that pwru prints, and among the events of retis.

use dropsleuth_core::model::ETHERTYPE_IPV4;

use super::trace_events::{add, site};
use crate::text::block::{Block, Row};
use crate::text::words::only_if;

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    let is_pwru =
        row.words.len() >= 3 && row.words[0].starts_with("0xff") && row.words[0].len() == 18;
    let reason = match row.text.split_once("(SKB_DROP_REASON_") {
        Some((_, rest)) => rest,
        None if row.text.contains("kfree_skb") && !is_pwru => {
            row.text.split_once(" drop (reason ")?.1
        }
        None => return only_if(is_pwru || row.words[0] == "SKB" && row.words.contains(&"FUNC")),
    };
    add(block, site("", Some(reason.split_once(')')?.0), ETHERTYPE_IPV4), 1);
    Some(())
}
