use hostel_machine_config::{Download, MAX_PAYLOAD_BYTES, Software, UserData};

use super::{Server, with_files};
use crate::payload::{FetchError, Fetcher, Payload, fetch};

#[tokio::test]
async fn it_presents_its_token_until_the_payload_is_there() {
    let payload = with_files("r1", &[("/etc/a", "a")]);
    let server = Server::start(vec![(511, vec![]), (503, vec![]), (200, payload.to_json())]).await;
    assert_eq!(fetch(&server.user_data.to_json()).await.unwrap(), payload);
    let requests = server.requests.lock();
    assert_eq!(requests.len(), 3);
    for line in [
        "GET /ignition HTTP/1.1",
        "authorization: Bearer c2VjcmV0",
        "nodepool: clusters/demo",
        "targetconfigversionhash: r1",
    ] {
        assert!(
            requests[2].lines().any(|sent| sent == line),
            "{}",
            requests[2]
        );
    }
}

#[tokio::test]
async fn a_final_answer_is_neither_retried_nor_followed() {
    for (status, body, expected) in [
        (401, vec![], "refused the request with 401"),
        (302, vec![], "refused the request with 302"),
        (200, b"<html>".to_vec(), "payload: expected value"),
        (200, vec![b' '; MAX_PAYLOAD_BYTES + 1], "more than 32 MiB"),
    ] {
        let server = Server::start(vec![(status, body)]).await;
        let error = fetch(&server.user_data.to_json()).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(server.requests.lock().len(), 1);
    }
}

#[tokio::test]
async fn a_server_of_another_authority_never_sees_the_token() {
    let server = Server::start(vec![(200, with_files("r1", &[]).to_json())]).await;
    let other = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let user_data = UserData {
        ca_pem: other.cert.pem(),
        ..server.user_data.clone()
    };
    let error = Fetcher::new(&user_data.to_json())
        .unwrap()
        .attempt()
        .await
        .unwrap_err();
    assert!(
        matches!(&error, FetchError::Unavailable(why) if why.contains("certificate")),
        "{error}"
    );
    assert!(server.requests.lock().is_empty());
}

#[tokio::test]
async fn unusable_user_data_fails_at_once() {
    let server = Server::start(vec![(500, vec![])]).await;
    let without_ca = UserData {
        ca_pem: "none".into(),
        ..server.user_data.clone()
    };
    let two_lines = UserData {
        node_pool: "a\r\nX-Other: b".into(),
        ..server.user_data.clone()
    };
    for json in [
        b"#cloud-config".to_vec(),
        b"{}".to_vec(),
        without_ca.to_json(),
        two_lines.to_json(),
    ] {
        let error = fetch(&json).await.unwrap_err();
        assert!(error.to_string().contains("user data"), "{error}");
    }
    assert!(server.requests.lock().is_empty());
}

#[tokio::test]
async fn a_program_is_kept_only_if_it_matches_its_checksum_and_is_fetched_once() {
    let server = Server::start(vec![(200, b"altered".to_vec()), (200, b"program".to_vec())]).await;
    let naming = |path: &str| {
        let sha256 = hostel_api::names::digest(b"program", 64);
        let software = Software {
            downloads: vec![Download {
                path: path.to_owned(),
                sha256,
            }],
            index: b"{}".to_vec(),
            command: vec![path.to_owned()],
        };
        let payload = with_files("r1", &[]).with_software(&software, "elsewhere.invalid", "secret");
        assert_eq!(Payload::from_json(&payload.to_json()).unwrap(), payload);
        payload
    };
    let (root, fetcher) = (
        tempfile::tempdir().unwrap(),
        Fetcher::new(&server.user_data.to_json()).unwrap(),
    );
    let outside = fetcher.programs(&naming("/etc/a"), root.path()).await;
    assert!(outside.unwrap_err().to_string().contains("outside"));

    let payload = naming("/opt/hostel/programs/set/a");
    let directory = root.path().join("opt/hostel/programs/set");
    let altered = fetcher.programs(&payload, root.path()).await;
    assert!(altered.unwrap_err().to_string().contains("checksum"));
    assert_eq!(directory.read_dir().unwrap().count(), 0);
    for _ in 0..2 {
        fetcher.programs(&payload, root.path()).await.unwrap();
    }
    assert_eq!(std::fs::read(directory.join("a")).unwrap(), b"program");
    assert_eq!(server.requests.lock().len(), 2);
}
