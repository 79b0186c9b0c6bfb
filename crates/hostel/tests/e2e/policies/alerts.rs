//! The chart's alerts, in a real Prometheus.

use std::{fs, process::Stdio};

use hostel_testkit::eventually;
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::harness::{Host, block_on, run};

const ALERTS: &str = include_str!("../../../../../charts/hostel/files/alerts.yaml");
const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus {
    _process: Child,
}

fn rules() -> Value {
    serde_saphyr::from_str(ALERTS).unwrap()
}

impl Prometheus {
    /// It scrapes the operator, and has the alerts without their waiting times.
    pub async fn scraping(host: &Host) -> Self {
        let log =
            fs::read_to_string(hostel_local::supervisor::log_path(&host.home, "operator")).unwrap();
        let line = log
            .lines()
            .rfind(|it| it.contains("metrics") && it.contains("127.0.0.1:"))
            .unwrap();
        let port: String = line
            .split("127.0.0.1:")
            .nth(1)
            .unwrap()
            .chars()
            .take_while(char::is_ascii_digit)
            .collect();
        let mut rules = rules();
        for rule in rules["groups"][0]["rules"].as_array_mut().unwrap() {
            rule.as_object_mut().unwrap().remove("for");
        }
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{"job_name": "hostel", "static_configs": [{"targets": [format!("127.0.0.1:{port}")]}]}],
        });
        fs::write(host.scratch().join("rules.json"), rules.to_string()).unwrap();
        fs::write(host.scratch().join("prometheus.json"), config.to_string()).unwrap();
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=prometheus.json",
            "--storage.tsdb.path=prometheus",
            &format!("--web.listen-address={ADDRESS}"),
        ]);
        Self {
            _process: command
                .current_dir(host.scratch())
                .stderr(Stdio::null())
                .kill_on_drop(true)
                .spawn()
                .unwrap(),
        }
    }

    pub async fn fires(&self, alert: &str) {
        let query = format!("ALERTS{{alertname=\"{alert}\",alertstate=\"firing\"}}");
        eventually(&format!("{alert} to fire"), || async {
            let answer = run(
                Command::new("promtool").args([
                    "query",
                    "instant",
                    &format!("http://{ADDRESS}"),
                    &query,
                ]),
                "",
            )
            .await;
            answer.stdout.contains(alert).then_some(())
        })
        .await;
    }
}

/// Hours would have to pass for most of them, so here Prometheus' own tool gets their series and the time.
#[test]
#[ignore = "in the slow suite"]
fn each_alert_fires_for_its_trouble_alone() {
    // Each series, with its values while all is well and in trouble, a minute apart.
    let cases = [
        ("HostelHasNoLeader", "hostel_leader", "1x200", "0x200"),
        (
            "HostelClusterNotServedOnce",
            "hostel_cluster_served",
            "1x200",
            "0x200",
        ),
        (
            "HostelControllerFailing",
            "hostel_reconciles_total{result=\"error\"}",
            "0x200",
            "0+9x200",
        ),
        (
            "HostelCertificateExpiring",
            "hostel_certificate_expiry_timestamp_seconds",
            "9000000x200",
            "90000x200",
        ),
        (
            "HostelPoolShortOfNodes",
            "hypershift_nodepools_available_replicas",
            "2x200",
            "1x200",
        ),
        (
            "HostelPoolDeletionStuck",
            "hypershift_nodepools_deleting_duration_seconds",
            "60x200",
            "0+60x200",
        ),
        (
            "HostelBackupFailing",
            "hostel_backup_failing",
            "0x200",
            "1x200",
        ),
        (
            "HostelBackupOverdue",
            "hostel_backup_due_timestamp_seconds",
            "0+60x200",
            "0x200",
        ),
        (
            "HostelUpgradeHalted",
            "hostel_upgrade_failed",
            "0x200",
            "1x200",
        ),
    ];
    let named = Vec::from_iter(
        rules()["groups"][0]["rules"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["alert"].clone()),
    );
    assert_eq!(named, cases.map(|it| it.0));
    let test = |alert: &str| {
        let series = cases
            .iter()
            .map(|&(name, series, well, ill)| (series, if name == alert { ill } else { well }));
        let series = series.chain([
            ("hypershift_nodepools_size", "2x200"),
            ("hostel_reconciles_total{result=\"success\"}", "0+1x200"),
        ]);
        let firing = json!({
            "expr": "count by (alertname) (ALERTS{alertstate=\"firing\"})", "eval_time": "3h",
            "exp_samples": [{"labels": format!("{{alertname=\"{alert}\"}}"), "value": 1}],
        });
        let series = Vec::from_iter(
            series.map(|(series, values)| json!({"series": series, "values": values})),
        );
        json!({"interval": "1m", "input_series": series, "promql_expr_test": [firing]})
    };
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("alerts.yaml"), ALERTS).unwrap();
    let tests = json!({"rule_files": ["alerts.yaml"], "tests": cases.map(|it| test(it.0))});
    fs::write(directory.path().join("tests.json"), tests.to_string()).unwrap();
    block_on(run(
        Command::new("promtool")
            .args(["test", "rules", "tests.json"])
            .current_dir(&directory),
        "",
    ))
    .ok();
}
