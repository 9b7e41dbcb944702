//! Failures of packets that had been merged.

use super::*;

impl Stretch<'_> {
    pub(super) fn merging(&self, group: &Group) -> Option<Finding> {
        let merge = group.merge.as_ref()?;
        let tunnelled = group.tunnelled * 2 > group.total();
        let mut finding = self
            .start(if tunnelled { Cause::TUNNEL_GRO_MERGE } else { Cause::MTU_EXCEEDED }, group);
        let (source, device) = (self.scene.sources[merge.point], &self.scene.devices[merge.point]);
        (finding.place.netns, finding.place.device) = (source.netns.clone(), device.clone());
        let fate = match (group.lost.total(), group.corrupted.total()) {
            (_, 0) => "were lost",
            (0, _) => "got a wrong checksum, which the receiver rejects,",
            _ => "were lost or got a wrong checksum",
        };
        let place = if merge.parts.is_some() { "at" } else { "at or before" };
        finding.summary = format!(
            "GRO merged {} {place} {}, and {} of those frames {fate} {}.",
            if tunnelled { "tunnel packets" } else { "packets" },
            source.name,
            count(group.total(), "segment"),
            self.between()
        );
        finding.cite(self.describe(merge), self.file(merge.point));
        self.cite_frames(&mut finding, group);
        let plain = |groups: &[Group; 2]| {
            groups[0].lost.of(Kind::Data) + groups[0].corrupted.of(Kind::Data)
        };
        let plain_failed = plain(&self.failed.lost) + plain(&self.failed.corrupted);
        let plain_passed =
            self.passed.packets.of(Kind::Data).saturating_sub(self.passed.once_merged);
        let text = format!(
            "{} of {} merged segments failed, and {} of {} others",
            number(group.total()),
            number(group.total() + self.passed.once_merged),
            number(plain_failed),
            number(plain_failed + plain_passed)
        );
        finding.cite(text, self.both_files());
        if merge.parts.is_none() || plain_passed == 0 || group.frames.len() < 3 {
            finding.confidence = Confidence::Likely;
        }
        let mut fix = self.turn_off(merge.point, "rx-gro");
        if let Some(device) = device {
            let knob = Knob::Device(device.clone(), DeviceKnob::Offload("rx-gro".to_owned()));
            fix.change =
                Change::Set(vec![Assignment { knob, old: None, new: Value::Switch(false) }]);
        }
        finding.remedy(
            format!("Turn GRO off on the device that receives these packets {place} {}. It costs some CPU there.", source.name),
            fix,
        );
        if group.bad_tunnel_checksums > 0 {
            finding.remedy(
                "Or update that host's kernel: Linux 6.1 cuts merged tunnel packets up again with a wrong outer checksum, and 6.12 does not.",
                None,
            );
        }
        Some(finding)
    }

    fn describe(&self, merge: &Merge) -> String {
        let (frame, len) = merge.frame;
        let merged = format!("frame {frame} ({} bytes)", number(len));
        let Some((before, parts)) = merge.parts.as_ref().filter(|(_, parts)| parts.len() > 1)
        else {
            return format!("{merged} at {} holds several segments", self.name(merge.point));
        };
        let sizes = if parts.iter().all(|part| part.1 == parts[0].1) {
            format!("{} bytes each", number(parts[0].1))
        } else {
            format!("up to {} bytes", number(parts.iter().map(|part| part.1).max().unwrap_or(0)))
        };
        let frames = list(parts.iter().map(|part| part.0), 8);
        format!(
            "frames {frames} ({sizes}) became {merged}, from {} to {}",
            self.name(*before),
            self.name(merge.point)
        )
    }
}
