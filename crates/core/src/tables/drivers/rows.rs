//! The counters of each driver, as its source defines them.
//!
//! A row is one kind of event. Its names all count that event, so the largest is taken; rows add up.
//! Names are written without queue numbers.

use super::Meaning::{self, *};

pub struct Driver {
    pub name: &'static str,
    /// Counters that only this driver has, for text that does not name it.
    pub marks: &'static [&'static str],
    pub rows: &'static [(Meaning, &'static [&'static str])],
}

#[rustfmt::skip]
pub const DRIVERS: &[Driver] = &[
    Driver { name: "mlx5_core", marks: &["rx_out_of_buffer", "rx_discards_phy", "rx_wqe_err"], rows: &[
        (RingOverflow, &["rx_out_of_buffer"]),
        (PortOverflow, &["rx_discards_phy", "rx_prio_discards", "rx_prio_buf_discard"]),
        (DamagedFrame, &["rx_crc_errors_phy", "rx_symbol_err_phy"]),
        (DamagedFrame, &["rx_in_range_len_errors_phy", "rx_undersize_pkts_phy", "rx_fragments_phy"]),
        (Oversize, &["rx_oversize_pkts_phy", "rx_jabbers_phy"]),
        (Oversize, &["rx_oversize_pkts_buffer", "rx_oversize_pkts_sw_drop"]),
        (CorrectedBits, &["rx_corrected_bits_phy", "rx_err_lane_phy"]),
        (XdpDrop, &["rx_xdp_drop"]),
        (OtherDrop, &["tx_queue_dropped", "tx_dropped"]),
        (OtherDrop, &["tx_discards_phy", "tx_errors_phy"]),
        (OtherDrop, &["rx_wqe_err"]),
        (NoLoss, &["rx_cache_full", "rx_buff_alloc_err", "rx_pcs_symbol_err_phy", "rx_steer_missed_packets",
            "rx_if_down_packets", "rx_out_of_range_len_phy", "rx_pp_recycle_cache_full", "rx_pp_recycle_ring_full"]),
    ] },
    Driver { name: "ixgbe", marks: &["rx_no_dma_resources", "fdir_miss"], rows: &[
        (RingOverflow, &["rx_no_dma_resources"]),
        (PortOverflow, &["rx_missed_errors"]),
        (Oversize, &["rx_long_length_errors"]),
        (NoLoss, &["fdir_miss", "fdir_overflow", "rx_no_buffer_count", "alloc_rx_page_failed", "alloc_rx_buff_failed"]),
    ] },
    Driver { name: "i40e", marks: &["port.rx_dropped", "port.rx_discards", "port.rx_crc_errors"], rows: &[
        // Newer kernels moved the ring's discards from the second name to the first.
        (RingOverflow, &["rx_missed_errors", "rx_dropped"]),
        (PortOverflow, &["port.rx_dropped", "port.rx_discards"]),
        (DamagedFrame, &["port.rx_crc_errors", "port.illegal_bytes"]),
        (Oversize, &["port.rx_oversize", "port.rx_jabber"]),
        (OtherDrop, &["port.tx_dropped_link_down"]),
        (OtherDrop, &["veb.rx_discards", "veb.tx_discards"]),
        (NoLoss, &["rx_alloc_fail", "rx_pg_alloc_fail", "port.rx_csum_bad", "port.arq_overflows", "port.rx_length_errors"]),
    ] },
    Driver { name: "ice", marks: &["rx_dropped.nic", "rx_crc_errors.nic"], rows: &[
        (RingOverflow, &["rx_dropped"]),
        (PortOverflow, &["rx_dropped.nic"]),
        (DamagedFrame, &["rx_crc_errors.nic", "illegal_bytes.nic"]),
        (Oversize, &["rx_oversize.nic", "rx_jabber.nic"]),
        (OtherDrop, &["tx_dropped_link_down.nic"]),
        (NoLoss, &["rx_alloc_fail", "rx_pg_alloc_fail", "rx_csum_bad.nic", "rx_length_errors.nic"]),
    ] },
    Driver { name: "iavf", marks: &[], rows: &[
        (RingOverflow, &["rx_discards"]),
        (OtherDrop, &["tx_discards"]),
    ] },
    Driver { name: "igb", marks: &["rx_long_byte_count"], rows: &[
        // rx_fifo_errors is the sum of these two rows.
        (RingOverflow, &["rx_drops"]),
        (PortOverflow, &["rx_missed_errors"]),
        (Oversize, &["rx_long_length_errors"]),
        (NoLoss, &["rx_no_buffer_count", "dropped_smbus", "rx_csum_err", "rx_alloc_failed"]),
    ] },
    Driver { name: "e1000e", marks: &["uncorr_ecc_errors"], rows: &[
        (RingOverflow, &["rx_missed_errors"]),
        (Oversize, &["rx_long_length_errors"]),
        (NoLoss, &["rx_no_buffer_count", "dropped_smbus", "rx_csum_offload_errors", "alloc_rx_buff_failed", "corr_ecc_errors"]),
    ] },
    Driver { name: "bnxt_en", marks: &["rx_stat_discard", "rx_total_ring_discards", "rx_total_discard_pkts"], rows: &[
        (RingOverflow, &["rx_discards", "rx_total_ring_discards", "rx_total_discard_pkts"]),
        (PortOverflow, &["rx_stat_discard", "rx_discard_packets_cos"]),
        (DamagedFrame, &["rx_fcs_err_frames", "rx_align_err_frames"]),
        (Oversize, &["rx_mtu_err_frames"]),
        (CorrectedBits, &["rx_corrected_bits", "rx_fec_corrected_blocks"]),
        (OtherDrop, &["rx_total_oom_discards"]),
        (OtherDrop, &["rx_total_netpoll_discards"]),
        (OtherDrop, &["tx_discards", "tx_total_ring_discards", "tx_total_discard_pkts"]),
        (NoLoss, &["rx_l4_csum_errors", "rx_total_l4_csum_errors", "missed_irqs", "total_missed_irqs", "rx_pcs_symbol_err"]),
    ] },
    Driver { name: "bnx2x", marks: &["rx_brb_discard", "rx_phy_ip_err_discards"], rows: &[
        (RingOverflow, &["rx_discards"]),
        (PortOverflow, &["rx_brb_discard"]),
        (PortOverflow, &["rx_brb_truncate"]),
        (Oversize, &["rx_oversize_packets", "rx_jabbers"]),
        (OtherDrop, &["rx_skb_alloc_discard"]),
        (OtherDrop, &["rx_phy_ip_err_discards"]),
        (NoLoss, &["rx_csum_offload_errors", "rx_mf_tag_discard"]),
    ] },
    Driver { name: "bnx2", marks: &["rx_fw_discards"], rows: &[
        (RingOverflow, &["rx_fw_discards"]),
        (PortOverflow, &["rx_discards"]),
        (PortOverflow, &["rx_ftq_discards"]),
    ] },
    Driver { name: "tg3", marks: &["mbuf_lwm_thresh_hit", "rxbds_empty"], rows: &[
        (RingOverflow, &["rx_discards"]),
        (DamagedFrame, &["rx_fcs_errors", "rx_align_errors"]),
        (Oversize, &["rx_frame_too_long_errors", "rx_jabbers"]),
        (OtherDrop, &["tx_discards"]),
        (NoLoss, &["dma_writeq_full", "dma_readq_full", "tx_comp_queue_full", "rxbds_empty"]),
    ] },
    Driver { name: "sfc", marks: &["port_rx_nodesc_drops", "rx_noskb_drops"], rows: &[
        (RingOverflow, &["port_rx_nodesc_drops", "rx_nodesc_drop_cnt", "rx_nodesc_drops"]),
        (RingOverflow, &["rx_nodesc_trunc"]),
        (PortOverflow, &["port_rx_overflow", "rx_overflow", "port_rx_pm_discard_bb_overflow", "port_rx_pm_discard_vfifo_full"]),
        (DamagedFrame, &["port_rx_bad", "rx_bad", "rx_eth_crc_err"]),
        (XdpDrop, &["rx_xdp_drops"]),
        (OtherDrop, &["rx_noskb_drops"]),
        (NoLoss, &["port_rx_dp_di_dropped_packets", "rx_tcp_udp_chksum_err", "rx_ip_hdr_chksum_err"]),
    ] },
    Driver { name: "ena", marks: &["wd_expired", "bw_in_allowance_exceeded"], rows: &[
        (Allowance, &["bw_in_allowance_exceeded"]),
        (Allowance, &["bw_out_allowance_exceeded"]),
        (Allowance, &["pps_allowance_exceeded"]),
        (Allowance, &["conntrack_allowance_exceeded"]),
        (Allowance, &["linklocal_allowance_exceeded"]),
        (XdpDrop, &["rx_xdp_drop"]),
        (NoLoss, &["rx_bad_csum", "rx_csum_bad", "tx_missed_tx", "rx_page_alloc_fail"]),
    ] },
    Driver { name: "gve", marks: &["rx_desc_err_dropped_pkt", "rx_drop_cnt"], rows: &[
        (RingOverflow, &["rx_drop_cnt"]),
        (Oversize, &["rx_drops_packet_over_mru"]),
        (XdpDrop, &["rx_xdp_drop"]),
        (OtherDrop, &["rx_dropped", "rx_dropped_pkt", "rx_desc_err_dropped_pkt", "rx_skb_alloc_fail"]),
        (OtherDrop, &["rx_drops_invalid_checksum"]),
        (NoLoss, &["rx_buf_alloc_fail", "page_alloc_fail"]),
    ] },
    Driver { name: "hv_netvsc", marks: &["tx_send_full", "rx_comp_busy"], rows: &[
        (XdpDrop, &["rx_xdp_drop"]),
        (OtherDrop, &["rx_no_memory"]),
        (OtherDrop, &["tx_no_memory"]),
        (OtherDrop, &["tx_too_big"]),
        (OtherDrop, &["vf_tx_dropped"]),
        (NoLoss, &["tx_no_space", "tx_send_full", "tx_busy", "rx_comp_busy"]),
    ] },
    Driver { name: "virtio_net", marks: &["rx_kicks"], rows: &[
        (XdpDrop, &["rx_xdp_drops"]),
        (OtherDrop, &["rx_drops"]),
        (OtherDrop, &["tx_xdp_tx_drops"]),
    ] },
    Driver { name: "veth", marks: &["peer_ifindex"], rows: &[(XdpDrop, &["rx_xdp_drops"])] },
    Driver { name: "vmxnet3", marks: &["pkts rx OOB", "ring full"], rows: &[
        (RingOverflow, &["pkts rx OOB"]),
        (XdpDrop, &["xdp drops"]),
        (OtherDrop, &["drv dropped rx total", "pkts rx err", "err", "fcs"]),
        (OtherDrop, &["drv dropped tx total", "hdr err"]),
        (OtherDrop, &["pkts tx err"]),
        (OtherDrop, &["pkts tx discard"]),
        (NoLoss, &["ring full", "rx buf alloc fail"]),
    ] },
];

/// The link statistics, which many drivers repeat. They count the drivers' events once more.
#[rustfmt::skip]
pub const GENERIC: &[(Meaning, &[&str])] = &[
    (RingOverflow, &["rx_missed_errors", "rx_missed", "rx_fifo_errors", "rx_over_errors", "rx_hw_drop_overruns"]),
    (DamagedFrame, &["rx_crc_errors", "rx_frame_errors", "rx_frame_column", "rx_align_errors", "align_errors"]),
    (DamagedFrame, &["tx_carrier_errors"]),
    (Oversize, &["rx_length_errors"]),
];
