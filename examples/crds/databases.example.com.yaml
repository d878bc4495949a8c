---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: databases.example.com
spec:
  group: example.com
  names:
    kind: Database
    plural: databases
    singular: database
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .status.endpoint
      name: Endpoint
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: Auto-generated derived type for DatabaseSpec via `CustomResource`
        properties:
          spec:
            description: >-
              A PostgreSQL server. Its password is the key `password` of the Secret with the
              same name.
            properties:
              size:
                description: The size of its volume, in GiB. It can only grow.
                format: uint32
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              tlsSecret:
                description: >-
                  The name of a Secret with `tls.crt` and `tls.key`. A new certificate restarts
                  the server.
                nullable: true
                type: string
              version:
                default: "17.5"
                description: The tag of the `postgres` image.
                type: string
            required:
            - size
            type: object
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              conditions:
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      maxItems: 0
                      minItems: 1
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
              endpoint:
                nullable: true
                type: string
              observedGeneration:
                default: -1
                format: int64
                type: integer
              size:
                description: The size with which it was last ready.
                format: uint32
                maximum: 4294967295.0
                minimum: 0.0
                nullable: true
                type: integer
              version:
                description: The version with which it was last ready.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Database
        type: object
    served: true
    storage: true
    subresources:
      status: {}
