//! `PodOverride` gives what `kubectl patch --local` gives.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use operator_runtime::workloads::PodOverride;
use operator_tests::*;

const TEMPLATE: &str = r#"
metadata: {labels: {app: db}, annotations: {a: "1", b: "2"}, finalizers: [x.io/a, x.io/b]}
spec:
  nodeSelector: {disk: ssd, zone: a}
  tolerations: [{key: a, operator: Exists}]
  imagePullSecrets: [{name: one}, {name: two}]
  hostAliases: [{ip: 10.0.0.1, hostnames: [a, b]}]
  securityContext: {fsGroup: 999, supplementalGroups: [1, 2]}
  topologySpreadConstraints: [{topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]
  initContainers: [{name: first, image: a}, {name: second, image: b, env: [{name: A, value: "1"}]}]
  volumes: [{name: data, emptyDir: {}}, {name: tls, secret: {secretName: tls, defaultMode: 288}}]
  containers:
  - name: db
    image: db:1
    args: [--a, --b]
    env: [{name: A, value: "1"}, {name: B, value: $(A)}, {name: C, valueFrom: {fieldRef: {fieldPath: x}}}]
    envFrom: [{secretRef: {name: a}}]
    ports: [{containerPort: 53, protocol: TCP}, {containerPort: 53, protocol: UDP}, {containerPort: 80}]
    resources: {requests: {cpu: "1", memory: 1Gi}}
    readinessProbe: {exec: {command: [ready]}, periodSeconds: 5}
    volumeMounts: [{name: data, mountPath: /data}, {name: tls, mountPath: /tls}]
  - {name: exporter, image: exporter:1}
  - {name: logger, image: logger:1}
"#;

/// One patch on each line. `db: FIELDS` stands for a patch of that container.
const PATCHES: &str = r#"
{metadata: {labels: {team: a}}}
{metadata: {annotations: {a: null, c: "3"}}}
{metadata: {annotations: {$patch: replace, only: "1"}}}
{metadata: {annotations: null}}
{metadata: {finalizers: [x.io/c, x.io/a]}}
{metadata: {$deleteFromPrimitiveList/finalizers: [x.io/a]}}
{spec: {nodeSelector: {zone: b, disk: null}}}
{spec: {nodeSelector: {$patch: delete}}}
{spec: {nodeSelector: {absent: null}}}
{spec: {tolerations: [{key: b, operator: Exists}]}}
{spec: {tolerations: []}}
{spec: {imagePullSecrets: [{name: three}]}}
{spec: {imagePullSecrets: [{name: two}, {name: one}]}}
{spec: {imagePullSecrets: []}}
{spec: {hostAliases: [{ip: 10.0.0.1, hostnames: [c]}, {ip: 10.0.0.2, hostnames: [d]}]}}
{spec: {securityContext: {supplementalGroups: [3], runAsUser: 1}}}
{spec: {topologySpreadConstraints: [{topologyKey: zone, maxSkew: 2}]}}
{spec: {affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: []}, podAffinity: null}}}
{spec: {affinity: {$patch: replace, nodeAffinity: {}}}}
{spec: {priorityClassName: high, terminationGracePeriodSeconds: 0, hostNetwork: false}}
{spec: {schedulingGates: [{name: a}, {name: b, $patch: delete}]}}
{spec: {initContainers: [{name: zeroth, image: z}]}}
{spec: {initContainers: [{name: second}, {name: third, image: c}]}}
{spec: {initContainers: [{name: second, env: [{name: B, value: "2"}]}]}}
{spec: {initContainers: [{$patch: replace}, {name: only, image: o}]}}
{spec: {initContainers: null}}
{spec: {volumes: [{name: cache, emptyDir: {medium: Memory}}]}}
{spec: {volumes: [{name: data, hostPath: {path: /x}}]}}
{spec: {volumes: [{name: data, hostPath: {path: /x}, emptyDir: null}]}}
{spec: {volumes: [{name: data, hostPath: {path: /x}, $retainKeys: [name, hostPath]}]}}
{spec: {volumes: [{name: tls, secret: {defaultMode: null}}]}}
{spec: {volumes: [{name: tls, $patch: delete}, {name: absent, $patch: delete}]}}
{spec: {containers: [{name: sidecar, image: s, args: null}]}}
{spec: {containers: [{name: exporter, $patch: delete}]}}
{spec: {containers: [{name: logger, image: "logger:2"}, {name: db, image: "db:2"}]}}
{spec: {containers: [{name: exporter}, {name: new, image: n1}, {name: logger}]}}
{spec: {$setElementOrder/containers: [{name: logger}, {name: db}]}}
{spec: {$setElementOrder/containers: [{name: db}, {name: new}], containers: [{name: new, image: n1}]}}
db: image: "db:2"
db: args: [--c]
db: args: null
db: env: [{name: D, value: "4"}]
db: env: [{name: B, value: "2"}, {name: D, value: $(B)}]
db: env: [{name: C}, {name: A}]
db: env: [{name: C, value: plain, valueFrom: null}]
db: env: [{name: A, $patch: delete}, {name: A, value: again}]
db: env: [{name: D, value: "1"}, {name: D, value: "2"}]
db: env: [{$patch: replace}]
db: envFrom: [{configMapRef: {name: b}}]
db: ports: [{containerPort: 53, name: dns}]
db: ports: [{containerPort: 53, $patch: delete}, {containerPort: 443}]
db: resources: {requests: {cpu: 500m}, limits: {memory: 2Gi, cpu: null}}
db: resources: {limits: {cpu: 2}}
db: resources: {$patch: replace, limits: {cpu: "2"}}
db: readinessProbe: {exec: null, tcpSocket: {port: 5432}}
db: volumeMounts: [{mountPath: /tls, readOnly: true}, {name: data, mountPath: /other}]
db: volumeDevices: [{name: data, devicePath: /dev/a}]
db: securityContext: {capabilities: {drop: [ALL]}}
"#;

fn by_kubectl(template: &Value, patch: &Value) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    let object = json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "a"}, "template": template});
    std::fs::write(&file, object.to_string()).unwrap();
    let mut kubectl = ControlPlane::shared().unwrap().kubectl().unwrap();
    kubectl.args(["patch", "--local", "-o", "json", "-f"]).arg(file.path());
    let output = kubectl.arg("-p").arg(json!({"template": patch}).to_string()).output().unwrap();
    assert!(output.status.success(), "{patch}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["template"].take()
}

fn assert_agrees(patch: Value) {
    let template: Value = serde_saphyr::from_str(TEMPLATE).unwrap();
    let mut ours = PodTemplateSpec::deserialize(&template).unwrap();
    PodOverride::deserialize(&patch)
        .unwrap()
        .apply_to(&mut ours)
        .unwrap_or_else(|why| panic!("{patch}: {why}"));
    let kubectls = PodTemplateSpec::deserialize(by_kubectl(&template, &patch)).unwrap();
    assert!(ours == kubectls, "{patch}\n{}\n{}", json!(ours), json!(kubectls));
}

#[test]
fn each_patch_of_the_table_gives_what_kubectl_gives() {
    let lines: Vec<_> = PATCHES.trim().lines().collect();
    assert!(lines.len() >= 40);
    for line in lines {
        let yaml = match line.strip_prefix("db: ") {
            Some(fields) => format!("{{spec: {{containers: [{{name: db, {fields}}}]}}}}"),
            None => line.to_owned(),
        };
        assert_agrees(serde_saphyr::from_str(&yaml).unwrap());
    }
}

#[test]
fn random_patches_of_a_list_give_kubectls_order() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..30 {
        let mut names = ["A", "B", "C", "D", "E"];
        random.shuffle(&mut names);
        let variables = names[..random.usize(1..=5)].iter().map(|name| match random.u8(..4) {
            0 => json!({"name": name, "$patch": "delete"}),
            _ => json!({"name": name, "value": "new"}),
        });
        let env: Vec<_> = variables.collect();
        assert_agrees(json!({"spec": {"containers": [{"name": "db", "env": env}]}}));
    }
}

#[test]
fn a_bad_patch_is_permanent_and_leaves_the_template_as_it_was() {
    let before: PodTemplateSpec = serde_saphyr::from_str(TEMPLATE).unwrap();
    for patch in [
        json!({"spec": {"hostname": "a", "nodeSelectr": {}}}),
        json!({"metadata": {"labels": {"app": "x"}}}),
    ] {
        let mut template = before.clone();
        let error = PodOverride::deserialize(patch).unwrap().apply_to(&mut template).unwrap_err();
        assert!(error.is::<Permanent>() && template == before);
    }
}
