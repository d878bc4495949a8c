---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.example.com
spec:
  conversion:
    strategy: Webhook
    webhook:
      clientConfig:
        service:
          name: queues-example-com
          namespace: default
          path: /convert
          port: 443
      conversionReviewVersions:
      - v1
  group: example.com
  names:
    kind: Queue
    plural: queues
    singular: queue
  scope: Namespaced
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: Auto-generated derived type for QueueSpec via `CustomResource`
        properties:
          spec:
            description: A message queue.
            properties:
              engine:
                description: It cannot be changed.
                type: string
              replicas:
                description: An odd number; the default is 3.
                format: uint32
                maximum: 4294967295.0
                minimum: 0.0
                nullable: true
                type: integer
            required:
            - engine
            type: object
        required:
        - spec
        title: Queue
        type: object
    served: true
    storage: true
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Auto-generated derived type for QueueSpec via `CustomResource`
        properties:
          spec:
            description: A message queue.
            properties:
              backend:
                type: string
              copies:
                format: uint32
                maximum: 4294967295.0
                minimum: 0.0
                nullable: true
                type: integer
            required:
            - backend
            type: object
        required:
        - spec
        title: Queue
        type: object
    served: true
    storage: false
