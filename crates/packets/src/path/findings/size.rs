//! Failures of packets above some size.

use super::*;

impl Stretch<'_> {
    /// Takes the packets that are larger than any delivered out of `lost`, if size explains them.
    pub(super) fn too_large(&self, lost: &mut Group) -> Option<Finding> {
        let largest = self.passed.largest;
        let above = || lost.sizes.range(largest.max(SMALLEST_MTU) + 1..);
        let (&smallest, _) = above().next()?;
        let large: u64 = above().map(|(_, packets)| packets).sum();
        let small = lost.total() - large;
        let rate = (small + 1) as f64 / (small + self.passed.packets.total() + 2) as f64;
        let reported = self
            .scene
            .totals
            .iter()
            .zip(0..)
            .find_map(|(totals, point)| Some((totals.reported_mtu?, point)));
        if largest == 0 || reported.is_none() && (large < 2 || rate.powf(large as f64) > 0.01) {
            return None;
        }
        let mut finding = self.start(Cause::MtuExceeded, lost);
        finding.packets = Some(large);
        finding.summary = format!(
            "{} of {} bytes or more vanished {}, and none that large got through: they exceed an MTU there.",
            count(large, "packet"),
            number(smallest.into()),
            self.between()
        );
        let text = format!(
            "the largest IP packet that got through had {} bytes at {}",
            number(largest.into()),
            self.name(self.from)
        );
        finding.cite(text, self.both_files());
        self.cite_frames(&mut finding, lost);
        let stayed_up =
            self.passed.between.zip(lost.first_time).is_some_and(|((_, last), first)| last > first);
        if let Some(((mtu, frame), point)) = reported {
            finding.cite(
                format!("frame {frame} at {} is ICMP naming an MTU of {mtu}", self.name(point)),
                self.file(point),
            );
        } else if stayed_up {
            finding.note(
                "No ICMP \"too big\" came back, so the sender cannot learn the size: a black hole.",
            );
        } else {
            finding.confidence = Confidence::Likely;
            finding
                .note("Nothing smaller was sent afterwards; a link that went down looks the same.");
        }
        finding.remedy(
            format!(
                "Raise the MTU of each link {} to carry {} bytes and any tunnel headers added there, or lower the sender's MTU.",
                self.between(),
                number(above().next_back().map_or(smallest, |(&size, _)| size).into())
            ),
            None,
        );
        if let Some(flow) = lost.flows.keys().next() {
            finding.next_step(
                "Measure the path's MTU from the sender.",
                format!("tracepath -n {}", flow.destination()),
            );
        }
        // Large packets are data of some kind, and the rest is ordinary loss.
        let mut left = large;
        for kind in [Kind::Data, Kind::Datagram, Kind::Icmp, Kind::Syn, Kind::Fin, Kind::Ack] {
            let taken = left.min(lost.lost.of(kind));
            lost.lost.0[kind as usize] -= taken;
            left -= taken;
        }
        lost.frames.clear();
        Some(finding)
    }
}
