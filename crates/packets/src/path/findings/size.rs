//! Failures of packets above some size.

use super::*;

/// The most that tunnels add between a capture and the link that an ICMP message is about.
const TUNNEL_HEADERS: u32 = 128;

impl Stretch<'_> {
    /// Takes the packets that are larger than any delivered out of `lost`, if size explains them.
    pub(super) fn too_large(&self, lost: &mut Group) -> Option<Finding> {
        let largest = self.passed.largest;
        let above = || lost.sizes.range(largest.max(SMALLEST_MTU) + 1..);
        let (&smallest, _) = above().next()?;
        let (&biggest, _) = above().next_back()?;
        let large: u64 = above().map(|(_, packets)| packets).sum();
        let small = lost.total() - large;
        let rate = (small + 1) as f64 / (small + self.passed.packets.total() + 2) as f64;
        let reported = self
            .scene
            .totals
            .iter()
            .zip(0..)
            .filter_map(|(totals, point)| Some((totals.reported_mtu?, point)))
            .find(|((mtu, _), _)| biggest + TUNNEL_HEADERS > *mtu);
        if largest == 0 || reported.is_none() && (large < 2 || rate.powf(large as f64) > 0.01) {
            return None;
        }
        let stayed_up =
            self.passed.between.zip(lost.first_time).is_some_and(|((_, last), first)| last > first);
        let is_shown = stayed_up || reported.is_some();
        // A link that goes down loses every size. Only TCP has a reason to send nothing smaller.
        if !is_shown && (small > 0 || lost.lost.of(Kind::Data) < large) {
            return None;
        }
        let mut finding = self.start(Cause::MTU_EXCEEDED, lost);
        finding.packets = Some(large);
        finding.summary = format!(
            "{} of {} bytes or more vanished {}, and none that large got through: {}.",
            count(large, "packet"),
            number(smallest.into()),
            self.between(),
            if is_shown { "they exceed an MTU there" } else { "an MTU, or a link that went down" }
        );
        let text = format!(
            "the largest IP packet that got through had {} bytes at {}",
            number(largest.into()),
            self.name(self.from)
        );
        finding.cite(text, self.both_files());
        self.cite_frames(&mut finding, lost);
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
            finding.confidence = Confidence::Possible;
            finding.note("Nothing smaller was sent afterwards, which would tell the two apart.");
        }
        if is_shown {
            finding.remedy(
                format!(
                    "Raise the MTU of each link {} to carry {} bytes and any tunnel headers added there, or lower the sender's MTU.",
                    self.between(),
                    number(biggest.into())
                ),
                None,
            );
        }
        if let Some(flow) = lost.flows.keys().next() {
            let first = if self.from < self.to { 0 } else { self.scene.sources.len() - 1 };
            finding.next_step(
                "Measure the path's MTU from the sender.",
                self.netns(first).run(command!("tracepath -n {}", flow.destination())),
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
