//! What the counters of particular drivers mean, as `analyze` is given them.

use dropsleuth_core::report::{Cause, Confidence, Report, Severity};

/// `driver` may be empty; counters are `name=value`, with `link.` before a link statistic.
fn report(driver: &str, counters: &str) -> Report {
    let mut text = format!("$ ethtool -S ntx0\ndriver: {driver}\n").replace("driver: \n", "");
    for (name, value) in counters.split(' ').filter_map(|counter| counter.split_once('=')) {
        text += &match name.strip_prefix("link.") {
            Some(name) => format!("/sys/class/net/ntx0/statistics/{name}:{value}\n"),
            None => format!("{name}: {value}\n"),
        };
    }
    super::report(&text)
}

#[test]
fn each_driver_loses_what_its_source_says() {
    type Losses = &'static [(Cause, u64)];
    #[rustfmt::skip]
    let cases: &[(&str, &str, Losses)] = &[
        ("igc", "rx_queue_0_drops=5 rx_missed_errors=7 rx_fifo_errors=12 rx_no_buffer_count=900", &[(Cause::NIC_RING_OVERFLOW, 12)]),
        ("e1000", "rx_missed_errors=7 rx_no_buffer_count=900 link.rx_missed_errors=7", &[(Cause::NIC_RING_OVERFLOW, 7)]),
        ("r8169", "rx_missed=7 link.rx_missed_errors=7", &[(Cause::NIC_RING_OVERFLOW, 7)]),
        ("qede", "no_buff_discards=5 brb_discards=7 link.rx_fifo_errors=5", &[(Cause::NIC_RING_OVERFLOW, 12)]),
        ("", "no_buff_discards=5 brb_discards=7 mac_filter_discards=900", &[(Cause::NIC_RING_OVERFLOW, 12)]),
        ("enic", "rx_no_bufs=9 rx_drop=0 link.rx_dropped=9", &[(Cause::NIC_RING_OVERFLOW, 9)]),
        ("mlx4_en", "rx_xdp_drop=9 rx0_xdp_drop=9", &[(Cause::BPF_PROGRAM_DROP, 9)]),
        ("mlx4_en", "rx_fifo_errors=9 rx_over_errors=9", &[(Cause::NIC_RING_OVERFLOW, 9)]),
        ("mana", "hc_tx_err_mtu_violation=9", &[(Cause::MTU_EXCEEDED, 9)]),
        ("idpf", "rx-csum_errors=900 link.rx_dropped=9", &[(Cause::NIC_RING_OVERFLOW, 9)]),
        ("ena", "queue_0_rx_xdp_drop=30 link.rx_dropped=39", &[(Cause::BPF_PROGRAM_DROP, 30), (Cause::NIC_RING_OVERFLOW, 9)]),
        ("igb", "link.rx_dropped=9", &[(Cause::UNEXPLAINED_DROP, 9)]),
        ("i40e", "rx_dropped=9 port.rx_dropped=0", &[(Cause::NIC_RING_OVERFLOW, 9)]),
        ("i40e", "rx_dropped=9 rx_missed_errors=30 link.rx_dropped=9", &[(Cause::NIC_RING_OVERFLOW, 30), (Cause::MTU_EXCEEDED, 9)]),
        ("i40e", "port.rx_length_errors=9 link.rx_length_errors=9", &[]),
        ("ice", "link.rx_length_errors=9 link.rx_errors=9", &[]),
        ("mlx5_core", "rx_out_of_range_len_phy=9 link.rx_length_errors=9 link.rx_errors=9", &[]),
        ("bnx2x", "rx_filtered_packets=9 link.rx_dropped=9", &[]),
        ("virtio_net", "link.rx_frame_errors=9", &[(Cause::UNEXPLAINED_DROP, 9)]),
        ("igb", "rx_crc_errors=9 rx_align_errors=3 link.rx_errors=12", &[(Cause::PHYSICAL_LINK_ERRORS, 12)]),
        ("e1000e", "rx_short_length_errors=9 rx_long_length_errors=0 rx_length_errors=9 rx_errors=9", &[]),
        ("e1000e", "rx_short_length_errors=9 rx_long_length_errors=4 link.rx_length_errors=13 link.rx_errors=13", &[(Cause::MTU_EXCEEDED, 4)]),
        ("", "link.rx_length_errors=9 link.rx_errors=9", &[(Cause::UNEXPLAINED_DROP, 9)]),
        ("tg3", "rx_frame_too_long_errors=9 link.rx_frame_column=9 link.rx_errors=9", &[(Cause::MTU_EXCEEDED, 9)]),
        ("bnx2", "rx_discards=9 link.rx_frame_column=9 link.rx_errors=9", &[(Cause::NIC_RING_OVERFLOW, 9)]),
        ("igb", "rx_crc_errors=9 link.rx_frame_column=9 link.rx_errors=9", &[(Cause::PHYSICAL_LINK_ERRORS, 9)]),
        ("igb", "rx_crc_errors=0 link.rx_frame_column=9 link.rx_errors=9", &[(Cause::UNEXPLAINED_DROP, 9)]),
        ("other", "rx_ring_nobuf=9 tx_fifo_overflow=900", &[(Cause::NIC_RING_OVERFLOW, 9)]),
        ("other", "rx_acl_drop=9 link.rx_dropped=9", &[(Cause::UNEXPLAINED_DROP, 9)]),
    ];
    for (driver, counters, expected) in cases {
        let report = report(driver, counters);
        let found: Vec<_> =
            report.losses().map(|loss| (loss.cause, loss.packets.unwrap())).collect();
        assert_eq!(&found, expected, "{driver}: {counters}");
    }
}

#[test]
fn alarming_names_of_harmless_counters_are_no_loss_with_any_driver() {
    for (driver, counter) in [
        ("mlx5_core", "rx3_arfs_err"),
        ("ice", "tx_hwtstamp_discarded"),
        ("igc", "rx_no_buffer_count"),
        ("qede", "mftag_filter_discards"),
        ("be2net", "rx_compl_err"),
        ("sfc", "ctpio_overflow_fail"),
        ("other", "rx_vlan_filter_drops"),
        ("other", "rx_fec_correctable_errors"),
    ] {
        for driver in [driver, "", "other"] {
            assert_eq!(
                report(driver, &format!("{counter}=900")).findings,
                [],
                "{driver}: {counter}"
            );
        }
    }
}

#[test]
fn what_a_name_or_a_sum_only_suggests_is_hedged() {
    for (driver, counters, severity) in [
        ("other", "rx_widget_err=9", Severity::Risk),
        ("", "link.rx_frame_column=9 link.rx_errors=9", Severity::Loss),
        ("i40e", "rx_dropped=9", Severity::Loss),
    ] {
        let [finding] = &report(driver, counters).findings[..] else { panic!("{counters}") };
        assert_eq!(finding.severity, severity, "{counters}");
        assert!(finding.confidence != Confidence::Confirmed && !finding.next_steps.is_empty());
    }
}
