//! How many segments a frame of TSO or GRO stands for.

use super::connections::Connection;
use super::sighting::{Kind, Sighting};

/// Segment sizes of common MTUs, with and without timestamps and tunnels.
const USUAL_UNITS: [u32; 10] = [1448, 1460, 1428, 1440, 1398, 1410, 1390, 1402, 1348, 1360];
const ETHERNET_MSS: u32 = 1460;

/// The size that the sender cuts segments to, and the largest frame that is one segment.
pub fn segment_size(
    connection: &mut Connection,
    side: usize,
    batch: &[Sighting],
    members: &[u32],
) -> (u32, u32) {
    let data = || members.iter().map(|&at| &batch[at as usize]).filter(|it| it.kind == Kind::Data);
    let Some(first) = data().next() else { return (ETHERNET_MSS, ETHERNET_MSS) };
    let offered = u32::from(connection.mss);
    let unit = offered.saturating_sub(first.options_len.into()).max(1);
    let cut = u32::from(connection.cut[side]);
    if offered != 0 {
        return if cut != 0 && cut < unit { (cut, cut) } else { (unit, offered) };
    }
    if cut != 0 && cut <= ETHERNET_MSS {
        return (cut, ETHERNET_MSS);
    }
    // With no handshake in the captures, it is the size that divides most large frames.
    let spans: Vec<u32> = data().take(256).map(|it| it.span).collect();
    let large = || spans.iter().filter(|&&span| span > ETHERNET_MSS);
    let divided = |unit: &u32| large().filter(|span| span.is_multiple_of(*unit)).count();
    let seen = spans.iter().copied().filter(|span| (500..=ETHERNET_MSS).contains(span)).max();
    match USUAL_UNITS.into_iter().chain(seen).max_by_key(divided) {
        Some(unit) if divided(&unit) * 3 > large().count() => {
            connection.cut[side] = unit as u16;
            (unit, ETHERNET_MSS)
        }
        _ => {
            let jumbo = large().copied().filter(|&span| span <= 9000).max();
            let unit = if cut == 0 { jumbo.unwrap_or(USUAL_UNITS[0]) } else { cut };
            (unit, unit.max(ETHERNET_MSS))
        }
    }
}
