//! Frames that were damaged on the wire.

use super::prelude::*;
use super::{shared::nic, shared::nic_length_errors};
use crate::tables::drivers::{self, Meaning};
use crate::view::DeviceView;

rule! {
    PHYSICAL_LINK_ERRORS = "physical-link-errors",
    title: "damaged frames on the link",
    listings: &[AT_SWITCH, RATE],
    needs: &[Need::Links],
    watches: &["rx_frame_column"],
    overlaps: &[&[RX_ERRORS, TX_ERRORS]],
    outranks: &[Cause::NIC_RING_OVERFLOW],
    settings: &["mtu", "driver"],
}

const DOC: &str = "\
The NIC threw frames away because their checksum or framing was wrong. The damage \
happened before the host saw them: in a cable, a connector, a transceiver or the switch \
port.

It shows in `rx_crc_errors`, `rx_frame_errors`, `tx_carrier_errors` and the driver's own \
counters. The `frame` column of ifconfig and `/proc/net/dev` also holds length errors and \
overruns, so alone it only suggests damage. Frames that are merely short are harmless.

Reseat or replace the cable and the optics, and compare speed, duplex and FEC mode with the \
switch port. No setting of the host repairs it.";

const AT_SWITCH: Reading = Reading {
    listing: Listing::SwitchCrcErrors,
    unit: Unit::Counter,
    severity: Severity::Loss,
    confidence: Confidence::Likely,
    summary: "The switch received {amount}{on} with a bad CRC.",
    remedy: Some(
        "Check the cable and the transceivers of that link, and that both ends agree on speed and duplex.",
    ),
    next_step: None,
};
const RATE: Reading = Reading {
    listing: Listing::LinkErrorRate,
    unit: Unit::HundredthsPerSecond,
    severity: Severity::Loss,
    confidence: Confidence::Likely,
    summary: "sar shows link errors{on} in up to {amount} ({names}). Some drivers count overruns and oversized frames there too.",
    remedy: Some(
        "Check the cable and the transceivers of that link, and that both ends agree on speed and duplex.",
    ),
    next_step: Some((
        "Add the detailed counters, and `ethtool -S` of the NIC or of a bond's ports.",
        "ip -s -s -d link",
    )),
};

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let on_hardware =
        |meanings| nic::losses(view, meanings).filter(|loss| nic::is_hardware(view, loss.spot));
    for loss in on_hardware(&[Meaning::DamagedFrame]) {
        let finding = ledger.book(RULE.cause, &loss);
        finding.path = nic::path(view, loss.spot, "wire");
        finding.summary = format!(
            "{} threw away {} that were damaged on the link.",
            view.the_device(loss.spot),
            count(loss.packets, "frame")
        );
        finding.remedy("Reseat or replace the cable and optics.", None);
        let device = view.device_word(loss.spot);
        let (link, optics) = (command!("ethtool {}", device), command!("ethtool -m {}", device));
        finding.next_step(
            "Compare speed, duplex and FEC with the switch port.",
            view.command(loss.spot, link),
        );
        finding.next_step("Read the transceiver's light levels.", view.command(loss.spot, optics));
    }
    on_hardware(&[Meaning::FrameColumn]).for_each(|column| frame_column(view, ledger, &column));
}

/// How much of the `frame` column other counters account for.
fn known_parts(device: &DeviceView) -> u64 {
    let length = nic::received(device, &[Meaning::WrongLength]);
    let overruns = match drivers::driver_of(device) {
        Some(driver) if drivers::OVERFLOW_IN_FRAME_COLUMN.contains(&driver) => {
            nic::received(device, &[Meaning::PortOverflow])
        }
        _ => 0,
    };
    let counted_overruns =
        device.stats.or_zero("rx_over_errors").max(device.driver_stats.or_zero("rx_over_errors"));
    nic::received(device, &[Meaning::DamagedFrame])
        .saturating_add(length.max(nic_length_errors::told_apart(device)))
        .saturating_add(overruns.max(counted_overruns))
}

fn frame_column<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>, column: &Loss<'a>) {
    let Some(device) = view.device(column.spot) else { return };
    let known = known_parts(device);
    let packets = column.packets.saturating_sub(known);
    let has_each_part = ["rx_length_errors", "rx_crc_errors", "rx_frame_errors"]
        .iter()
        .all(|name| device.stats.get(name).is_some());
    if has_each_part {
        return;
    }
    // Two tools are not run at the same instant.
    let is_skew = packets <= known / 100;
    let may_be_damage = !drivers::lists(device, Meaning::DamagedFrame);
    if is_skew || !may_be_damage {
        ledger.debit(column.spot, Link("rx_errors"), packets);
    }
    if is_skew {
        return;
    }
    let (name, frames) = (view.the_device(column.spot), count(packets, "frame"));
    let loss = Loss { packets, ..column.emptied() };
    let finding =
        ledger.book(if may_be_damage { RULE.cause } else { Cause::UNEXPLAINED_DROP }, &loss);
    finding.confidence = Confidence::Possible;
    if may_be_damage {
        finding.summary = format!(
            "{name} counted {frames} as damaged, of a wrong length or overrun: the frame column adds these up."
        );
        finding.remedy("If they are CRC errors, reseat or replace the cable and optics.", None);
    } else {
        finding.summary = format!(
            "{name} counted {frames} of a wrong length or overrun, by the frame column less the driver's count of damage."
        );
    }
    finding.next_step(
        "Read each kind of error apart.",
        view.command(column.spot, command!("ip -s -s link show {}", view.device_word(column.spot))),
    );
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(
            Scene::counters()
                .device("eth0", None)
                .link("rx_errors", 12)
                .link("rx_crc_errors", 12)
                .driver("rx_crc_errors_phy", 12),
            Some(12),
        )],
        near_miss: vec![
            Scene::counters().device("vxlan0", Some("vxlan")).link("rx_frame_errors", 12),
        ],
    }
}
