//! Marks findings that are consistent with a known bug: its symptom, its signs and its kernels.

use crate::causes::prelude::*;
use crate::causes::shared::bugs::{Affected, KNOWN, Known, Sign};

pub fn annotate(view: &View, findings: &mut [Finding]) {
    for known in KNOWN {
        let affected = known.bug.affects(&view.recording.host);
        // A message that only this bug prints stands in for a kernel version that is not known.
        let is_named_in_log = known.signs.iter().any(|sign| matches!(sign, Sign::Logged(_)));
        if affected == Affected::No || affected == Affected::Unknown && !is_named_in_log {
            continue;
        }

        for finding in findings.iter_mut().filter(|finding| {
            finding.severity == Severity::Loss && known.symptoms.contains(&finding.cause)
        }) {
            let is_judged =
                finding.facts.bug_fix == Some(known.fix) || is_ruled_out(known, finding);
            if !is_judged && known.signs.iter().all(|sign| shows(view, finding, *sign)) {
                add(view, known, finding);
            }
        }
    }
}

/// A ring that was seen full was not taken for full by mistake.
fn is_ruled_out(known: &Known, finding: &Finding) -> bool {
    known.symptoms.contains(&Cause::TAP_PHANTOM_FULL)
        && finding.cause == Cause::TAP_QUEUE_FULL
        && finding.confidence == Confidence::Confirmed
}

fn shows(view: &View, finding: &Finding, sign: Sign) -> bool {
    let mut devices = view.devices().map(|(_, device)| device);
    match sign {
        Sign::Kind(kind) => {
            finding.facts.spot.and_then(|it| view.device(it)).is_some_and(|it| it.is_kind(kind))
        }
        Sign::Driver(driver) => {
            devices.any(|device| crate::tables::drivers::driver_of(device) == Some(driver))
        }
        Sign::Offload(names) => devices
            .any(|device| names.iter().any(|name| device.facts.offloads.get(*name) == Some(&true))),
        Sign::Tunnel => {
            matches!(finding.cause, Cause::TUNNEL_CHECKSUM_OFFLOAD | Cause::TUNNEL_GRO_MERGE)
                || devices.any(|device| device.is_kind("vxlan") || device.is_kind("geneve"))
        }
        Sign::Conntrack(name) => {
            view.namespaces.iter().any(|namespace| namespace.conntrack.moved(name).is_some())
        }
        Sign::Logged(words) => !view.logged(words).is_empty(),
    }
}

fn add(view: &View, known: &Known, finding: &mut Finding) {
    let kernel = view
        .recording
        .host
        .kernel
        .as_ref()
        .map(|kernel| format!(" of Linux {kernel}"))
        .unwrap_or_default();
    finding.note(format!("This is consistent with a known bug{kernel}: {}.", known.title));
    finding.remedy(
        format!("If it is that bug: {} The fix is commit {}.", known.workaround, known.fix),
        None,
    );
    finding.next_step(format!("To confirm the bug: {}", known.test), None);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_marked(kernel: &str, scene: Scene) -> bool {
        let mut recording = scene.build();
        recording.host.kernel = Some(kernel.to_owned());
        let findings = crate::diagnose(&recording).findings;
        findings
            .iter()
            .flat_map(|finding| &finding.notes)
            .any(|note| note.contains("consistent with a known bug"))
    }

    #[test]
    fn symptom_driver_feature_and_build_must_all_match() {
        let host = |driver: &str, lro: bool| {
            Scene::pasted().device("ens192", None).with(|device| {
                device.driver = Some(driver.to_owned());
                device.offloads.insert("rx-lro".into(), lro);
            })
        };
        let symptom = |scene: Scene| scene.protocol("IpFragFails", 900);
        assert!(is_marked("5.15.160", symptom(host("vmxnet3", true))));
        assert!(!is_marked("5.15.186", symptom(host("vmxnet3", true))));
        assert!(!is_marked("5.15.160", symptom(host("vmxnet3", false))));
        assert!(!is_marked("5.15.160", symptom(host("e1000e", true))));
        assert!(!is_marked("5.15.160", host("vmxnet3", true).protocol("UdpNoPorts", 900)));
    }
}
