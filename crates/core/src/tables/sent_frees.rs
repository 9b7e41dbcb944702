//! Where drivers free packets that they have sent, by a call that the kernel traces as a drop.
//!
//! What such a driver really drops, it counts in the device's statistics, which the rules read.

use super::Site;
use crate::model::DropSite;

/// Each driver's function, and the callers that a compiler may fold it into.
#[rustfmt::skip]
const TRANSMIT_COMPLETION: &[&str] = &[
    "airoha_qdma_tx_napi_poll",
    "aq_ring_tx_clean",
    "bnad_txcmpl_process", "bnad_tx_complete",
    "bnx2_tx_int", "bnx2_poll_work",
    "bnx2x_free_tx_pkt", "bnx2x_tx_int",
    "bnxt_tx_int",
    "cdc_ncm_fill_tx_frame",
    "cpsw_tx_handler",
    "e100_tx_clean", "e100_poll",
    "enic_free_wq_buf", "enic_wq_free_buf", "enic_wq_service",
    "fec_enet_tx_queue", "fec_enet_tx", "fec_enet_rx_napi",
    "gfar_clean_tx_ring", "gfar_poll_tx_sq",
    "igbvf_put_txbuf", "igbvf_clean_tx_irq",
    "ixgb_unmap_and_free_tx_resource", "ixgb_clean_tx_irq", "ixgb_clean",
    "lan743x_tx_release_desc", "lan743x_tx_release_completed_descriptors",
    "lan78xx_tx_buf_fill", "lan78xx_tx_bh", "lan78xx_bh", "lan78xx_poll",
    "mvneta_txq_bufs_free", "mvneta_txq_done",
    "mvpp2_txq_bufs_free", "mvpp2_txq_done",
    "netxen_process_cmd_ring",
    "nv_tx_done", "nv_tx_done_optimized",
    "octep_iq_process_completions", "octep_vf_iq_process_completions",
    "pcnet32_tx", "pcnet32_poll",
    "qede_free_tx_pkt", "qede_tx_int", "qede_poll",
    "qlcnic_process_cmd_ring",
    "r8152_tx_agg_fill", "tx_bottom", "bottom_half",
    "ravb_tx_free",
    "rswitch_tx_free", "rswitch_poll",
    "sky2_tx_complete",
    "slic_xmit_complete", "slic_handle_irq", "slic_poll",
    "tx_free_skb", "free_tx_poll", // hinic
    "vmxnet3_unmap_pkt", "vmxnet3_tq_tx_complete",
    "xge_txc_poll",
    "xgene_enet_tx_completion", "xgene_enet_process_ring",
];

/// Here the trace cannot name the driver. A free in an interrupt is put off to the first, as all of
/// xen-netfront's are; kernels built with frame pointers show the helper in place of its caller.
const FOR_ANY_DRIVER: &[&str] =
    &["net_tx_action", "__dev_kfree_skb_any", "dev_kfree_skb_any_reason"];

/// What was freed at this site, if it is one of those.
pub fn explain(site: &DropSite) -> Option<&'static str> {
    let is_among = |functions: &[&'static str]| {
        functions.iter().any(|function| Site::function(function).matches(site))
    };
    if is_among(TRANSMIT_COMPLETION) {
        Some("packets that their driver freed after sending them")
    } else {
        is_among(FOR_ANY_DRIVER).then_some("packets that a driver freed without counting a drop")
    }
}

#[cfg(test)]
mod tests {
    use crate::causes::tests::scene::Scene;
    use crate::diagnose;
    use crate::report::Cause;

    fn losses(scene: Scene) -> Vec<(Cause, Option<u64>)> {
        diagnose(&scene.build()).losses().map(|finding| (finding.cause, finding.packets)).collect()
    }

    #[test]
    fn sent_packets_are_no_loss_and_hide_none() {
        for function in ["vmxnet3_tq_tx_complete", "net_tx_action", "dev_kfree_skb_any_reason"] {
            let sent = || Scene::traced().device("eth0", None).drops("", function, 500);
            assert_eq!(losses(sent()), [], "{function}");
            assert_eq!(
                losses(sent().link("tx_dropped", 70)),
                [(Cause::UNEXPLAINED_DROP, Some(70))],
                "{function}"
            );
        }
    }

    #[test]
    fn a_packet_that_the_driver_refused_is_loss() {
        let refused = Scene::traced().device("eth0", None).drops("", "vmxnet3_tq_xmit", 9);
        assert_eq!(losses(refused), [(Cause::OTHER_KERNEL_DROP, Some(9))]);
    }
}
