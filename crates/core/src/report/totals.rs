//! Weighs totals since boot. Every working host has gathered some, and they say nothing of today.

use crate::causes::prelude::*;

const EVERYDAY_SHARE: f64 = 0.0005;
/// A full queue is always worth knowing of. Below this share and rate, it is no present fault.
const RARE_SHARE: f64 = 0.000_01;
const RARE_PER_HOUR: f64 = 60.0;
/// So few that their share does not matter, on a host that has been up for long enough.
const HANDFUL: u64 = 10;
const FEW: u64 = 1000;
const FEW_PER_HOUR: f64 = 10.0;

pub fn weigh(view: &View, findings: &mut [Finding]) {
    let hours = view.recording.host.uptime.map(|seconds| seconds as f64 / 3600.0);
    for finding in
        findings.iter_mut().filter(|it| it.facts.is_total && it.severity == Severity::Loss)
    {
        let Some((packets, spot)) = finding.packets.zip(finding.facts.spot) else { continue };
        let traffic = finding.out_of.or_else(|| traffic(view, spot, finding.cause));
        let is_under_share =
            |most: f64| traffic.is_some_and(|all| (packets as f64) < all as f64 * most);
        let is_under_rate = |most: f64| hours.is_some_and(|hours| (packets as f64) < hours * most);
        let is_everyday = crate::causes::rule(finding.cause).is_some_and(|rule| rule.is_everyday);
        let is_few = packets <= FEW && is_under_rate(FEW_PER_HOUR);
        finding.severity = if is_everyday && spot.device.is_none() {
            if !(is_few || is_under_share(EVERYDAY_SHARE)) {
                continue;
            }
            Severity::Harmless
        } else if is_few && (packets <= HANDFUL || is_under_share(EVERYDAY_SHARE))
            || is_under_rate(RARE_PER_HOUR) && is_under_share(RARE_SHARE)
            || finding.cause == Cause::UNEXPLAINED_DROP
                && hours.is_some()
                && is_under_share(EVERYDAY_SHARE)
        {
            Severity::Risk
        } else {
            continue;
        };
        let weights = [
            traffic.map(|all| format!("{} of {}", share(packets, all), count(all, "packet"))),
            hours.map(|hours| format!("gathered in {}", count(hours.ceil() as u64, "hour"))),
        ];
        let weights = weights.into_iter().flatten().collect::<Vec<_>>().join(", ");
        finding.summary += &format!(" That is {weights}: too few to show a fault.");
        if finding.severity == Severity::Harmless {
            finding.background = Some("stray packet".to_owned());
            finding.remedies.clear();
            finding.tune_only.clear();
        }
    }
}

/// The packets that the counter had a chance to count.
fn traffic(view: &View, spot: Spot, cause: Cause) -> Option<u64> {
    let (counters, names): (_, &[&str]) = match cause {
        _ if spot.device.is_some() => (&view.device(spot)?.stats, &["rx_packets", "tx_packets"]),
        Cause::UDP_NO_LISTENER | Cause::UDP_RCVBUF_OVERFLOW => {
            (&view.namespace(spot).protocols, &["UdpInDatagrams", "Udp6InDatagrams"])
        }
        Cause::LISTEN_QUEUE_OVERFLOW => (&view.namespace(spot).protocols, &["TcpPassiveOpens"]),
        _ => (&view.namespace(spot).protocols, &["IpInReceives", "Ip6InReceives"]),
    };
    let totals = names.iter().filter_map(|name| counters.moved(name)).filter(|it| it.is_total());
    totals.map(|total| total.value()).reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn severity(scene: Scene, hours: Option<u64>) -> Severity {
        let mut recording = scene.build();
        recording.host.uptime = hours.map(|hours| hours * 3600);
        crate::diagnose(&recording).findings[0].severity
    }

    fn closed_port(scene: Scene, dropped: u64, taken: u64) -> Scene {
        scene.protocol("UdpNoPorts", dropped).protocol("UdpInDatagrams", taken)
    }

    #[test]
    fn stray_packets_are_weighed_by_share_and_by_uptime() {
        let total =
            |dropped, taken, hours| severity(closed_port(Scene::pasted(), dropped, taken), hours);
        assert_eq!(total(60, 900_000, None), Severity::Harmless);
        assert_eq!(total(60, 900, Some(48)), Severity::Harmless);
        assert_eq!(total(60, 900, Some(1)), Severity::Loss);
        assert_eq!(total(60, 900, None), Severity::Loss);
        // A long uptime does not thin out a flood.
        assert_eq!(total(50_000, 900_000, Some(9000)), Severity::Loss);
    }

    #[test]
    fn a_few_percent_of_retransmissions_since_boot_are_a_risk() {
        let resent = |segments| {
            Scene::pasted().protocol("TcpOutSegs", 1_000_000).protocol("TcpRetransSegs", segments)
        };
        assert_eq!(severity(resent(20_000), Some(500)), Severity::Risk);
        assert_eq!(severity(resent(80_000), Some(500)), Severity::Loss);
    }

    #[test]
    fn a_rise_is_never_weighed() {
        assert_eq!(severity(closed_port(Scene::counters(), 60, 900_000), Some(48)), Severity::Loss);
    }

    #[test]
    fn a_queue_that_overflowed_rarely_is_a_risk_and_only_if_the_uptime_shows_it() {
        let overflow = |dropped| {
            Scene::pasted()
                .protocol("UdpRcvbufErrors", dropped)
                .protocol("UdpInDatagrams", 90_000_000)
        };
        assert_eq!(severity(overflow(200), Some(500)), Severity::Risk);
        assert_eq!(severity(overflow(200), None), Severity::Loss);
        assert_eq!(severity(overflow(200_000), Some(500)), Severity::Loss);
    }
}
