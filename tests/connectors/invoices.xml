<?xml version="1.0" encoding="UTF-8"?>
<model name="ex:model" xmlns="http://www.alfresco.org/model/dictionary/1.0">
  <imports>
    <import uri="http://www.alfresco.org/model/dictionary/1.0" prefix="d"/>
    <import uri="http://www.alfresco.org/model/content/1.0" prefix="content"/>
  </imports>
  <namespaces>
    <namespace uri="urn:example" prefix="ex"/>
  </namespaces>
  <constraints>
    <constraint name="ex:states" type="LIST">
      <parameter name="allowedValues">
        <list><value>open</value><value>paid|Paid in full</value></list>
      </parameter>
    </constraint>
  </constraints>
  <types>
    <type name="ex:record">
      <parent>content:content</parent>
      <properties>
        <property name="ex:number">
          <type>d:text</type>
          <mandatory enforced="true">true</mandatory>
          <constraints>
            <constraint type="REGEX">
              <parameter name="expression"><value>(?!0)\d+</value></parameter>
              <parameter name="requiresMatch"><value>true</value></parameter>
            </constraint>
          </constraints>
        </property>
        <property name="ex:language">
          <type>d:text</type>
          <mandatory>true</mandatory>
          <default>en</default>
        </property>
      </properties>
    </type>
    <type name="ex:invoice">
      <parent>ex:record</parent>
      <overrides>
        <property name="ex:number">
          <constraints>
            <constraint type="LENGTH">
              <parameter name="maxLength"><value>4</value></parameter>
            </constraint>
          </constraints>
        </property>
      </overrides>
    </type>
    <type name="ex:signed">
      <parent>content:content</parent>
      <mandatory-aspects><aspect>ex:reviewed</aspect></mandatory-aspects>
    </type>
  </types>
  <aspects>
    <aspect name="ex:facts">
      <properties>
        <property name="ex:year">
          <type>d:int</type>
          <constraints>
            <constraint type="MINMAX">
              <parameter name="minValue"><value>1990</value></parameter>
              <parameter name="maxValue"><value>2100</value></parameter>
            </constraint>
          </constraints>
        </property>
        <property name="ex:amount"><type>d:double</type></property>
        <property name="ex:final"><type>d:boolean</type></property>
        <property name="ex:due"><type>d:date</type></property>
        <property name="ex:states">
          <type>d:text</type>
          <multiple>true</multiple>
          <constraints><constraint ref="ex:states"/></constraints>
        </property>
        <property name="ex:codes">
          <type>d:text</type>
          <multiple>true</multiple>
          <constraints>
            <constraint type="REGEX">
              <parameter name="expression"><value>.*(?&lt;!\\)!.*</value></parameter>
              <parameter name="requiresMatch"><value>false</value></parameter>
            </constraint>
          </constraints>
        </property>
      </properties>
    </aspect>
    <aspect name="ex:reviewed">
      <properties>
        <property name="ex:reviewer"><type>d:text</type><mandatory>true</mandatory></property>
        <property name="ex:remark"><type>d:text</type></property>
      </properties>
    </aspect>
  </aspects>
</model>
