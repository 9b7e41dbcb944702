//! `ovs-ofctl dump-flows`.

use dropsleuth_core::model::Listing;

use crate::text::block::{Block, Row};
use crate::text::words::{integer, only_if, starts_with_any, value_of};

/// The fields that change while a flow stays the same.
const CHANGING: &[&str] =
    &["duration=", "n_packets=", "n_bytes=", "idle_age=", "hard_age=", "n_offload_"];

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    let Some(packets) = value_of(&row.words, "n_packets=") else {
        return only_if(starts_with_any(row.text, &["NXST_FLOW reply", "OFPST_FLOW reply"]));
    };
    let packets = integer(packets)?;
    if value_of(&row.words, "actions=")? == "drop" {
        let flow: Vec<&str> =
            row.words.iter().copied().filter(|word| !starts_with_any(word, CHANGING)).collect();
        block.count_listed(Listing::DroppingFlow, None, &flow.join(" "), packets);
    }
    Some(())
}
