//! `cilium monitor`.

use dropsleuth_core::model::Listing;

use crate::text::block::{Block, Row};
use crate::text::words::{only_if, starts_with_any};

const OTHER_EVENTS: &[&str] = &[
    "-> endpoint ",
    "-> stack ",
    "-> overlay ",
    "-> network ",
    "-> host ",
    "Policy verdict log:",
    "Listening for events on",
];

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    let Some((_, rest)) = row.text.split_once("xx drop (") else {
        return only_if(starts_with_any(row.text, OTHER_EVENTS));
    };
    let (reason, _) = rest.split_once(") flow ")?;
    block.listed(Listing::CiliumDrop, None, reason).value += 1;
    Some(())
}
