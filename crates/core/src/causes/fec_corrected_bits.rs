//! Bit errors that the link repaired.

use super::prelude::*;
use super::shared::nic;
use crate::tables::drivers::Meaning;

rule! {
    FEC_CORRECTED_BITS = "fec-corrected-bits",
    title: "bit errors repaired by FEC",
}

const DOC: &str = "\
Fast links expect bit errors and repair them with forward error correction. The \
corrected-bit and per-lane counters grow on a healthy link, and no frame is lost to them.

Errors that FEC cannot repair show as `physical-link-errors`.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in nic::losses(view, &[Meaning::CorrectedBits]) {
        let finding = ledger.remark(RULE.cause, Confidence::Confirmed, loss.spot);
        finding.severity = Severity::Harmless;
        finding.evidence = loss.evidence();
        finding.summary = format!(
            "Forward error correction repaired bit errors{}. That is normal on fast links and loses no frame.",
            view.on_device(loss.spot),
        );
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![(
            Scene::counters().device("eth0", None).driver("rx_corrected_bits_phy", 153_303_800),
            None,
        )],
        near_miss: vec![Scene::counters().device("eth0", None).driver("rx_crc_errors_phy", 3)],
    }
}
